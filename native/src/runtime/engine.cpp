#include "runtime/engine.h"

#include <algorithm>
#include <charconv>

#include "cuda/layout.h"
#include "runtime/inputs.h"

namespace kiln {
namespace {

using Shapes = std::map<std::string, Shape>;

std::optional<int64_t> whole_number(std::string_view text) {
    uint32_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
    return number;
}

// A dimension's name may be a product of numbers and names, such as "3*height".
int64_t named_size(std::string_view name, const Dims& dims) {
    if (const auto found = dims.find(std::string(name)); found != dims.end()) return found->second;
    const size_t star = name.find('*');
    if (star == std::string_view::npos || name.size() > 256) return whole_number(name).value_or(-1);
    const int64_t left = named_size(name.substr(0, star), dims),
                  right = named_size(name.substr(star + 1), dims);
    return left < 0 || right < 0 ? -1 : multiply(left, right);
}

bool is_known(const Shape& shape) { return std::find(shape.begin(), shape.end(), -1) == shape.end(); }

// As far as the plan's formulas reach: a CPU segment has none.
Shapes shapes_from_plan(const CudaPlan& plan, const Tensors& inputs) {
    Shapes known;
    for (const auto& [name, tensor] : inputs) known[name] = tensor.shape;
    for (const auto& each : plan.segments) {
        const auto* segment = std::get_if<GpuSegment>(&each);
        if (!segment) continue;
        std::vector<Shape> shapes;
        for (const Port& port : segment->inputs) {
            const auto found = known.find(port.name);
            if (found != known.end() && is_known(found->second)) shapes.push_back(found->second);
        }
        if (shapes.size() < segment->inputs.size()) continue;
        const cuda::Layout layout(*segment, shapes);
        for (size_t i = 0; i < segment->outputs.size(); ++i) {
            const Port& port = segment->outputs[i];
            Shape& shape = known[port.name] = layout.outputs[i].shape;
            for (size_t axis = 0; axis < port.found.size(); ++axis) {
                if (port.found[axis] >= 0) shape[axis] = -1;
            }
        }
    }
    return known;
}

}  // namespace

Engine::Engine(std::unique_ptr<const EngineFile> file, const LoadOptions& options)
    : file_(std::move(file)), cpu_options_(options.cpu) {
    if (options.cpu.threads < 0 || options.cpu.threads > 1024) {
        fail(KILN_ERROR_ARGUMENT, "threads is {}.\nGive a number from 1 to 1024, or 0.",
             {options.cpu.threads});
    }
    for (const auto* specs : {&data().inputs, &data().outputs}) {
        for (const TensorSpec& spec : *specs) {
            if (find_dtype(spec.dtype)) continue;
            fail(KILN_ERROR_UNSUPPORTED,
                 "'{}' has the type {}, which libkiln cannot pass.\n"
                 "Run this engine from Python, or cut the graph at tensors of numbers.",
                 {spec.name, spec.dtype});
        }
    }
    if (options.device != "cpu") open_gpu(options);
    if (!gpu_) cpu_ = std::make_unique<CpuProgram>(data().cpu, data().tensors, options.cpu);
}

void Engine::open_gpu(const LoadOptions& options) {
    const std::string_view name = options.device;
    const int64_t number = name.substr(0, 5) == "cuda:" ? whole_number(name.substr(5)).value_or(-1) : -1;
    const auto index = number >= 0 && number <= 9999 ? std::optional(static_cast<int>(number)) : std::nullopt;
    if (name != "auto" && name != "cuda" && !index) {
        fail(KILN_ERROR_ARGUMENT, "device is '{}'.\nUse auto, cpu, cuda, or cuda:N for GPU number N.",
             {name});
    }
    try {
        gpu_ = std::make_unique<cuda::Program>(cuda::Device(index), data(), options.cpu);
        device_ = format("cuda:{}", {gpu_->device.index});
    } catch (const cuda::NoGpu&) {
        if (name != "auto") throw;
    } catch (const Error& error) {
        if (name != "auto") throw;
        options.warn(std::string("The engine runs on the CPU. ") + error.what());
    }
}

std::map<std::string, Shape> Engine::infer_shapes(const Tensors& inputs) const {
    const Dims dims = bind_inputs(data().inputs, inputs);
    const Shapes planned = gpu_ ? shapes_from_plan(gpu_->plan, inputs) : Shapes();
    std::optional<Shapes> inferred;
    Shapes shapes;
    for (const TensorSpec& spec : data().outputs) {
        Shape& shape = shapes[spec.name];
        if (const auto found = planned.find(spec.name); found != planned.end()) {
            shape = found->second;
            continue;
        }
        for (const Size& size : spec.shape.value_or(std::vector<Size>())) {
            shape.push_back(size.kind == Size::kName ? named_size(size.name, dims) : size.number);
        }
        if (spec.shape && (is_known(shape) || dims.empty())) continue;
        if (!inferred) inferred = CpuProgram::infer_shapes(data().graph, data().tensors, dims, cpu_options_);
        const Shape& better = (*inferred)[spec.name];
        if (!spec.shape && better.empty()) shapes.erase(spec.name);
        if (!spec.shape && !better.empty()) shape = better;
        if (!spec.shape || better.size() != shape.size()) continue;
        for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = std::max(shape[axis], better[axis]);
    }
    return shapes;
}

const TensorSpec& find_spec(const std::vector<TensorSpec>& specs, const char* name, const char* kind) {
    if (!name && specs.size() == 1) return specs.front();
    for (const TensorSpec& spec : specs) {
        if (name && spec.name == name) return spec;
    }
    std::string choices;
    for (const TensorSpec& spec : specs)
        choices += format("{}'{}'", {choices.empty() ? "" : ", ", spec.name});
    if (!name)
        fail(KILN_ERROR_INPUT, "The engine has {} {}s.\nName one of {}.", {specs.size(), kind, choices});
    fail(KILN_ERROR_INPUT, "The engine has no {} '{}'.\nThe choices are {}.", {kind, name, choices});
}

Shape declared_shape(const TensorSpec& spec) {
    Shape shape;
    if (!spec.shape) return shape;
    for (const Size& size : *spec.shape) shape.push_back(size.kind == Size::kName ? -1 : size.number);
    return shape;
}

}  // namespace kiln
