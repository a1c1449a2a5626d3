#include "engine/checks.h"

#include <elf.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "engine/weights.h"

namespace kiln {
namespace {

using NameSet = std::set<std::string>;

constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxSharedBytes = 1 << 20;
constexpr size_t kMaxArguments = 512;
constexpr int kMaxFormulaDepth = 128;
constexpr const char* kOtherTypes =
    "@(sequence|optional|object|bfloat16|complex@(64|128)|float[468]_e[0-9]m[0-9]?(fn|fnuz|fnu)|?(u)int[24])";

bool is_index(int64_t index, size_t size) { return static_cast<uint64_t>(index) < size; }

bool are_indices(const Indices& indices, size_t size) {
    return std::all_of(indices.begin(), indices.end(), [&](int64_t index) { return is_index(index, size); });
}

bool is_printable(const std::string& text) {
    return std::all_of(text.begin(), text.end(), [](char c) { return c >= ' ' && c <= '~'; });
}

void check_spec(const TensorSpec& spec) {
    const bool is_known = find_dtype(spec.dtype) || (spec.dtype.size() < 20 && is_printable(spec.dtype) &&
                                                     !fnmatch(kOtherTypes, spec.dtype.c_str(), FNM_EXTMATCH));
    require(is_known, "'{}' has the type '{}'", {spec.name, spec.dtype});
    const size_t rank = spec.shape ? spec.shape->size() : 0;
    require(rank <= kMaxRank, "'{}' has {} dimensions", {spec.name, rank});
    for (size_t axis = 0; axis < rank; ++axis) {
        const Size& size = (*spec.shape)[axis];
        require(size.kind <= Size::kName && size.number >= 0, "'{}' has a malformed shape", {spec.name});
    }
    if (!spec.range) return;
    const auto& [min, opt, max] = *spec.range;
    bool is_sane = min.size() == rank && opt.size() == rank && max.size() == rank;
    for (size_t axis = 0; is_sane && axis < rank; ++axis) {
        is_sane = 0 <= min[axis] && min[axis] <= opt[axis] && opt[axis] <= max[axis];
    }
    require(is_sane, "'{}' has the range {}, {}, {}", {spec.name, min, opt, max});
}

void check_weights(const std::map<std::string, Weight>& weights, const Tensors& tensors) {
    for (const auto& entry : weights) describe(entry.second, tensors);
}

void check_cpu_plan(const CpuPlan& plan, const Tensors& tensors) {
    for (const auto& step : plan.steps) {
        if (const auto* session = std::get_if<Session>(&step)) {
            check_weights(session->graph.weights, tensors);
            if (session->signed_graph) check_weights(session->signed_graph->weights, tensors);
        } else {
            check_weights(std::get<OperatorCall>(step).constants, tensors);
            check_weights(std::get<OperatorCall>(step).tensor_attributes, tensors);
        }
    }
}

// The driver is given machine code without its length, and trusts the tables inside it.
void check_kernel(const Kernel& kernel) {
    require(0 < kernel.threads && kernel.threads <= kMaxThreads &&
                is_index(kernel.shared_bytes, kMaxSharedBytes + 1),
            "kernel '{}' asks for {} threads and {} shared bytes",
            {kernel.name, kernel.threads, kernel.shared_bytes});
    require(is_printable(kernel.name), "a kernel is named '{}'", {kernel.name});
    const std::string_view code = kernel.cubin.view;
    if (code.substr(0, SELFMAG) != ELFMAG) return;
    Elf64_Ehdr elf{};
    std::memcpy(&elf, code.data(), std::min(code.size(), sizeof elf));
    const auto holds = [&](uint64_t start, uint64_t size, uint64_t entries) {
        return start <= code.size() && size * entries <= code.size() - start;
    };
    // The count of sections ends at byte 62, and nothing after it is read.
    require(code.size() >= offsetof(Elf64_Ehdr, e_shstrndx) &&
                holds(elf.e_phoff, elf.e_phentsize, elf.e_phnum) &&
                holds(elf.e_shoff, elf.e_shentsize, elf.e_shnum),
            "the machine code of kernel '{}' is cut short", {kernel.name});
}

void check_size(const Size& size, const NameSet& dims, int depth = kMaxFormulaDepth) {
    if (size.kind == Size::kName) {
        require(dims.count(size.name), "a size depends on '{}', which is no dimension of an input",
                {size.name});
    } else if (size.kind != Size::kNumber) {
        const bool is_binary = size.kind == Size::kDivide || size.kind == Size::kModulo ||
                               size.kind == Size::kAtMost || size.kind == Size::kEqual;
        require(depth > 0 && (is_binary ? size.args.size() == 2 : !size.args.empty()),
                "a formula is malformed");
        for (const Size& arg : size.args) check_size(arg, dims, depth - 1);
    }
}

void check_found_sizes(const GpuSegment& segment) {
    const auto finds = [](const Port& port) { return !port.found.empty(); };
    const auto& outputs = segment.outputs;
    if (segment.late_conditions.empty() && std::none_of(outputs.begin(), outputs.end(), finds)) return;
    require(!outputs.empty(), "a segment has late conditions and no output");
    const Port& last = outputs.back();
    require(last.dtype == "int32" && last.shape.size() == 1 && last.shape[0].kind == Size::kNumber &&
                !finds(last),
            "'{}' is no list of sizes", {last.name});
    for (const Port& port : outputs) {
        require(
            !finds(port) || (port.found.size() == port.shape.size() &&
                             *std::max_element(port.found.begin(), port.found.end()) < last.shape[0].number),
            "'{}' finds its sizes at {}", {port.name, port.found});
    }
}

void check_tensor_map(const LaunchArgument& map, const NameSet& dims) {
    const size_t rank = map.box.size();
    const auto fits = [](int64_t side) { return 0 < side && side <= 256; };
    require(1 < rank && rank <= 5 && map.sizes.size() == rank && map.strides.size() == rank - 1 &&
                (map.box[0] == 32 || map.box[0] == 64 || map.box[0] == 128) &&
                std::all_of(map.box.begin(), map.box.end(), fits),
            "a task has a malformed tensor map");
    for (const Size& size : map.sizes) check_size(size, dims);
    for (const Size& stride : map.strides) check_size(stride, dims);
}

void check_task(const Task& task, size_t index, size_t kernels, size_t buffers, const NameSet& dims) {
    require(kernels > 0, "a plan has tasks but no kernels");
    require(are_indices(task.after, index), "task {} waits for {}", {index, task.after});
    check_size(task.macs, dims);
    check_size(task.traffic, dims);
    for (const Launch& launch : task.launches) {
        require(is_index(launch.kernel, kernels), "task {} launches kernel {} of {}",
                {index, launch.kernel, kernels});
        require(launch.args.size() <= kMaxArguments, "task {} has {} arguments", {index, launch.args.size()});
        check_size(launch.blocks, dims);
        check_size(launch.when, dims);
        for (const LaunchArgument& arg : launch.args) {
            require(!arg.has_buffer() || is_index(arg.buffer, buffers), "task {} points to buffer {} of {}",
                    {index, arg.buffer, buffers});
            check_size(arg.value, dims);
            if (arg.kind == LaunchArgument::kTensorMap) check_tensor_map(arg, dims);
        }
    }
}

void check_segment(const GpuSegment& segment, size_t kernels, const Tensors& tensors) {
    NameSet dims;
    for (const Port& port : segment.inputs) {
        for (const Size& size : port.shape) {
            if (size.kind == Size::kName) dims.insert(size.name);
        }
    }
    for (const auto* ports : {&segment.inputs, &segment.outputs}) {
        for (const Port& port : *ports) {
            require(find_dtype(port.dtype) && port.shape.size() <= kMaxRank,
                    "'{}' is '{}' with {} dimensions on the GPU", {port.name, port.dtype, port.shape.size()});
            for (const Size& size : port.shape) check_size(size, dims);
        }
    }
    check_found_sizes(segment);
    for (const Weight& weight : segment.constants) describe(weight, tensors);
    for (const Condition& condition : segment.conditions) check_size(condition.holds, dims);
    for (size_t index = 0; index < segment.scratch.size(); ++index) {
        const Scratch& part = segment.scratch[index];
        require(are_indices(part.above, index), "scratch {} lies above {}", {index, part.above});
        check_size(part.nbytes, dims);
    }
    const size_t buffers =
        segment.inputs.size() + segment.outputs.size() + segment.constants.size() + segment.scratch.size();
    for (size_t index = 0; index < segment.tasks.size(); ++index) {
        check_task(segment.tasks[index], index, kernels, buffers, dims);
    }
    if (const auto& form = segment.quantized_input) {
        const auto& [factor, shift, after] = form->levels;
        const bool is_sane =
            std::abs(factor) < 0x1p60 && std::abs(shift) < 0x1p60 && -256 < after && after < 256;
        require(segment.inputs.size() == 1 && is_index(form->index, segment.tasks.size()) && is_sane,
                "a segment's quantized input does not fit it");
        check_task(form->task, static_cast<size_t>(form->index), kernels, buffers, dims);
    }
}

void check_cuda_plan(const CudaPlan& plan, NameSet made, const Tensors& tensors) {
    const auto reads = [&](const std::string& name) {
        require(made.count(name), "a segment reads '{}', which nothing gives", {name});
    };
    for (const Kernel& kernel : plan.kernels) check_kernel(kernel);
    for (const Kernel& kernel : plan.vision) check_kernel(kernel);
    for (const auto& segment : plan.segments) {
        if (const auto* gpu = std::get_if<GpuSegment>(&segment)) {
            check_segment(*gpu, plan.kernels.size(), tensors);
            for (const Port& port : gpu->inputs) reads(port.name);
            for (const Port& port : gpu->outputs) made.insert(port.name);
            continue;
        }
        const auto& cpu = std::get<CpuSegment>(segment);
        check_cpu_plan(cpu.plan, tensors);
        for (const std::string& name : cpu.inputs) reads(name);
        const NameSet given(cpu.plan.outputs.begin(), cpu.plan.outputs.end());
        for (const std::string& name : cpu.outputs) {
            require(given.count(name), "a CPU segment's plan lacks one of its outputs");
            made.insert(name);
        }
    }
    for (const std::string& name : plan.outputs) {
        require(made.count(name), "no segment gives the output '{}'", {name});
    }
}

}  // namespace

void check_engine(const EngineData& data) {
    const std::set<std::string> precisions{"fp32", "fp16", "bf16", "int8", "fp8"};
    require(precisions.count(data.precision) != 0, "its precision is '{}'", {data.precision});
    NameSet inputs;
    for (const TensorSpec& spec : data.inputs) {
        require(inputs.insert(spec.name).second, "two inputs have one name");
        check_spec(spec);
    }
    Names outputs;
    for (const TensorSpec& spec : data.outputs) {
        outputs.push_back(spec.name);
        check_spec(spec);
    }
    check_weights(data.graph.weights, data.tensors);
    check_cpu_plan(data.cpu, data.tensors);
    require(data.cpu.outputs == outputs, "the CPU plan has other outputs than the engine");
    for (const CudaPlan& plan : data.cuda) {
        require(plan.outputs == outputs, "the plan for {} has other outputs than the engine", {plan.target});
        check_cuda_plan(plan, inputs, data.tensors);
    }
}

}  // namespace kiln
