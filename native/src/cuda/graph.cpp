#include "cuda/graph.h"

#include <algorithm>
#include <set>

namespace kiln::cuda {
namespace {

int64_t blocks_of(const Launch& launch, const Task& task, const Layout& layout, int64_t processors) {
    if (evaluate(launch.blocks, layout.dims) <= 0) return 0;
    const int64_t wanted = layout.int32(launch.blocks, task);
    if (!launch.persistence) return wanted;
    const int64_t step = std::max<int64_t>(launch.persistence->step, 1);
    const int64_t resident = multiply(processors, launch.persistence->per_processor);
    return std::min(wanted, std::max<int64_t>(resident / step, 1) * step);
}

}  // namespace

// A task with no blocks is left out, and passes its dependencies on.
SegmentGraph::SegmentGraph(const Program& program, size_t segment, const Layout& layout, Address arena)
    : context_(program.device.context) {
    const size_t ports = layout.segment.inputs.size() + layout.segment.outputs.size();
    std::vector<Address> addresses(ports);
    const std::vector<Address>& constants = program.constants.at(segment);
    addresses.insert(addresses.end(), constants.begin(), constants.end());
    for (const int64_t offset : layout.offsets) addresses.push_back(arena + offset);

    std::vector<std::set<size_t>> stands_for;
    nodes_.reserve(layout.launches.size());
    for (const Launch* launch : layout.launches) {
        const Task& task = layout.segment.tasks[stands_for.size()];
        std::set<size_t> sources;
        for (const int64_t earlier : task.after) {
            sources.insert(stands_for[earlier].begin(), stands_for[earlier].end());
        }
        const int64_t blocks = launch ? blocks_of(*launch, task, layout, program.device.multiprocessors) : 0;
        stands_for.push_back(blocks ? std::set{nodes_.size()} : sources);
        if (blocks == 0) continue;

        const Kernel& kernel = program.plan.kernels[launch->kernel];
        Node& node = nodes_.emplace_back();
        node.after.assign(sources.begin(), sources.end());
        node.early_start = kernel.early_start;
        node.values.resize(launch->args.size());
        for (size_t position = 0; position < launch->args.size(); ++position) {
            const LaunchArgument& arg = launch->args[position];
            node.pointers.push_back(&node.values[position]);
            if (arg.kind == LaunchArgument::kInteger) node.values[position] = layout.int32(arg.value, task);
            if (!arg.has_buffer()) continue;
            if (arg.kind == LaunchArgument::kTensorMap) node.maps.try_emplace(position, arg, layout.dims);
            node.values[position] = addresses[arg.buffer];
            if (static_cast<size_t>(arg.buffer) < ports) node.ports.emplace_back(position, arg.buffer);
        }
        node.parameters = {program.functions[launch->kernel],
                           {static_cast<unsigned>(blocks), 1, 1},
                           {static_cast<unsigned>(kernel.threads), 1, 1},
                           static_cast<unsigned>(kernel.shared_bytes),
                           node.pointers.data(),
                           nullptr,
                           nullptr,
                           nullptr};
    }
}

void SegmentGraph::point_at(const std::vector<Address>& ports) {
    for (Node& node : nodes_) {
        for (const auto& [position, port] : node.ports) {
            node.is_stale = node.is_stale || node.values[position] != ports[port];
            node.values[position] = ports[port];
        }
        for (auto& [position, map] : node.maps)
            node.pointers[position] = map.pointed_at(node.values[position]);
    }
}

// With `early_start`, the kernels that wait for their predecessors themselves may start before those end.
void SegmentGraph::build(bool early_start) {
    constexpr EdgeData kProgrammatic{1, 0, 1, {}};
    Graph* graph = nullptr;
    KILN_CUDA(cuGraphCreate, &graph, 0);
    graph_ = {graph, {context_, driver().cuGraphDestroy}};
    for (Node& node : nodes_) {
        KILN_CUDA(cuGraphAddKernelNode_v2, &node.handle, graph, nullptr, 0, &node.parameters);
        node.is_stale = false;
        for (const size_t source : node.after) {
            if (early_start && node.early_start) {
                KILN_CUDA(cuGraphAddDependencies_v2, graph, &nodes_[source].handle, &node.handle,
                          &kProgrammatic, 1);
            } else {
                KILN_CUDA(cuGraphAddDependencies, graph, &nodes_[source].handle, &node.handle, 1);
            }
        }
    }
    GraphExec* executable = nullptr;
    KILN_CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0);
    executable_ = {executable, {context_, driver().cuGraphExecDestroy}};
}

void SegmentGraph::launch(const std::vector<Address>& ports, Stream* stream) {
    if (nodes_.empty()) return;
    point_at(ports);
    if (!executable_) {
        const auto starts_early = [](const Node& node) { return node.early_start; };
        const bool early_start =
            driver().cuGraphAddDependencies_v2 && std::any_of(nodes_.begin(), nodes_.end(), starts_early);
        try {
            build(early_start);
        } catch (const Refused&) {
            if (!early_start) throw;
            build(false);
        }
    }
    for (Node& node : nodes_) {
        if (!node.is_stale) continue;
        KILN_CUDA(cuGraphExecKernelNodeSetParams_v2, executable_.get(), node.handle, &node.parameters);
        node.is_stale = false;
    }
    KILN_CUDA(cuGraphLaunch, executable_.get(), stream);
}

void SegmentGraph::launch_in_order(const std::vector<Address>& ports, Stream* stream) {
    point_at(ports);
    for (const Node& node : nodes_) {
        const KernelNode& call = node.parameters;
        KILN_CUDA(cuLaunchKernel, call.function, call.grid[0], 1, 1, call.block[0], 1, 1, call.shared_bytes,
                  stream, call.args, nullptr);
    }
}

}  // namespace kiln::cuda
