#include "runtime/context.h"

#include <algorithm>
#include <cstring>

#include "runtime/inputs.h"
#include "vision/preprocess.h"

namespace kiln {
namespace {

constexpr size_t kInferencesKept = 256;

}  // namespace

Context::Context(std::shared_ptr<const Engine> engine) : engine_(std::move(engine)) {
    if (engine_->gpu()) executor_.emplace(*engine_->gpu());
    for (const TensorSpec& spec : engine_->data().outputs) targets_[spec.name] = {};
}

std::pair<kiln_memory, size_t> Context::locate(const std::string& name, const void* data,
                                               kiln_memory memory) const {
    const cuda::Program* gpu = engine_->gpu();
    if (memory == KILN_DEVICE && !gpu) {
        fail(KILN_ERROR_INPUT,
             "'{}' is in GPU memory, but the engine runs on the CPU.\n"
             "Pass host memory, or load the engine on the device \"cuda\".",
             {name});
    }
    if (!gpu || !data) return {memory == KILN_DEVICE ? KILN_DEVICE : KILN_HOST, SIZE_MAX};
    const cuda::Allocation found = cuda::locate(data);
    if (memory == kAnyMemory) memory = found.is_on_device ? KILN_DEVICE : KILN_HOST;
    if (memory == KILN_HOST && !found.is_on_device) return {memory, SIZE_MAX};
    if (memory == KILN_HOST) {
        fail(KILN_ERROR_INPUT, "'{}' is in GPU memory, but was given as the host's.\nSay KILN_DEVICE.",
             {name});
    }
    if (!found.is_known) {
        fail(KILN_ERROR_INPUT,
             "The address of '{}' is not in GPU memory: it is a host pointer, or was freed.\n"
             "Say KILN_HOST for host memory, and keep an allocation alive while it is in use.",
             {name});
    }
    if (found.is_on_device && found.device != gpu->device.index) {
        fail(KILN_ERROR_INPUT,
             "'{}' is on GPU {}, but the engine is on GPU {}.\nMove the tensor, or load the engine there.",
             {name, found.device, gpu->device.index});
    }
    return {memory, found.remaining};
}

void Context::set_input(const char* name, Tensor tensor) {
    const TensorSpec& spec = find_spec(engine_->data().inputs, name, "input");
    forget_input(spec.name);
    check_input(spec, tensor);
    const auto [memory, room] = locate(spec.name, tensor.bytes() ? tensor.data : nullptr, tensor.memory);
    tensor.memory = memory;
    if (tensor.bytes() > room) {
        fail(KILN_ERROR_INPUT,
             "The buffer of input '{}' holds {} bytes, but {} of shape {} takes {}.\n"
             "Check the element type and the batch size of the data in it.",
             {spec.name, room, spec.dtype, tensor.shape, tensor.bytes()});
    }
    if (memory == KILN_HOST && cuda::address_of(tensor.data) % tensor.dtype->size != 0) {
        fail(KILN_ERROR_INPUT, "Input '{}' is not aligned to its elements.\nGive an address that {} divides.",
             {spec.name, tensor.dtype->size});
    }
    inputs_[spec.name] = std::move(tensor);
}

// Ahead of setting it, so that after a failure no run reads the earlier data.
void Context::forget_input(const std::string& name) {
    inputs_.erase(name);
    if (name == image_input_) placements_.clear();
}

void Context::set_images(const char* name, const std::vector<kiln_image>& images) {
    const std::vector<TensorSpec>& specs = engine_->data().inputs;
    const TensorSpec& spec = !name && !specs.empty() ? specs.front() : find_spec(specs, name, "input");
    forget_input(spec.name);
    vision::Prepared prepared = vision::prepare(engine_->data().preprocess, spec, images);
    set_input(spec.name.c_str(), prepared.tensor);
    for (const TensorSpec& other : specs) {
        if (other.name != "pixel_mask" || &other == &spec) continue;
        set_input(other.name.c_str(), vision::pixel_mask(other, prepared));
    }
    image_input_ = spec.name;
    placements_ = std::move(prepared.placements);
    has_run_images_ = false;
}

void Context::set_output(const char* name, Target target) {
    const TensorSpec& spec = find_spec(engine_->data().outputs, name, "output");
    targets_[spec.name] = {};
    const auto [memory, room] = locate(spec.name, target.data, target.memory);
    targets_[spec.name] = {target.data, std::min(target.capacity, room), memory};
}

const Tensor& Context::infer_output(const char* name) {
    const TensorSpec& spec = find_spec(engine_->data().outputs, name, "output");
    std::vector<Shape> shapes;
    for (const auto& entry : inputs_) shapes.push_back(entry.second.shape);
    auto known = inferred_.find(shapes);
    if (known == inferred_.end()) {
        Tensors outputs;
        for (auto& [output, shape] : engine_->infer_shapes(inputs_)) {
            const TensorSpec& own = find_spec(engine_->data().outputs, output.c_str(), "output");
            outputs[output] = {find_dtype(own.dtype), std::move(shape)};
        }
        if (inferred_.size() >= kInferencesKept) inferred_.clear();
        known = inferred_.emplace(std::move(shapes), std::move(outputs)).first;
    }
    const auto found = known->second.find(spec.name);
    if (found != known->second.end()) return found->second;
    fail(KILN_ERROR_UNSUPPORTED,
         "Only a run can tell how many dimensions '{}' has.\nRun, and read the shape from the output.",
         {spec.name});
}

void Context::run(std::optional<cuda::Stream*> stream) {
    // An input may be an output of the last run, so those are kept until this one has read it.
    const Tensors previous = std::move(outputs_);
    outputs_.clear();
    has_run_images_ = true;
    bind_inputs(engine_->data().inputs, inputs_);
    for (const auto& [name, tensor] : inputs_) {
        if (tensor.data || tensor.bytes() == 0) continue;
        fail(KILN_ERROR_INPUT, "Input '{}' has a shape but no data.\nSet it with an address.", {name});
    }
    if (executor_) {
        outputs_ = executor_->run(inputs_, targets_, stream);
        return;
    }
    const std::string& precision = engine_->data().precision;
    if (precision == "int8" || precision == "fp8") require_numbers(inputs_, engine_->data());
    Tensors outputs = engine_->cpu()->run(inputs_);
    for (const auto& [name, target] : targets_) {
        if (target.data) target.require_room(name, outputs.at(name));
    }
    for (const auto& [name, target] : targets_) {
        if (!target.data) continue;
        Tensor& output = outputs.at(name);
        std::copy_n(output.as<char>(), output.bytes(), static_cast<char*>(target.data));
        output = {output.dtype, output.shape, target.data};
    }
    outputs_ = std::move(outputs);
}

const Tensor& Context::output(const char* name) const {
    const TensorSpec& spec = find_spec(engine_->data().outputs, name, "output");
    const auto found = outputs_.find(spec.name);
    if (found != outputs_.end()) return found->second;
    fail(KILN_ERROR_INPUT,
         "There is no output '{}': there has been no run, or the last one failed.\nRun first.", {spec.name});
}

const vision::Result& Context::result(size_t image, std::optional<double> score, std::optional<double> iou) {
    if (image >= placements_.size() || !has_run_images_) {
        fail(KILN_ERROR_INPUT,
             "There is no result for image {}: {} images have been set and run.\nSet the images, and then "
             "run.",
             {image, has_run_images_ ? placements_.size() : 0});
    }
    std::vector<Tensor> outputs;
    for (const TensorSpec& spec : engine_->data().outputs) {
        if (outputs.emplace_back(output(spec.name.c_str())).memory == KILN_HOST) continue;
        fail(KILN_ERROR_INPUT, "The head cannot read '{}', which is on the GPU.\nLeave it on the host.",
             {spec.name});
    }
    const Shape& batch = inputs_.at(image_input_).shape;
    return result_ = vision::decode(engine_->data(), outputs, placements_[image], static_cast<int64_t>(image),
                                    batch.size() == 4 ? batch[0] : 1, score, iou);
}

bool Context::uses_host_memory() const {
    const auto is_on_host = [](const auto& entry) {
        return entry.second.memory == KILN_HOST && entry.second.data;
    };
    return std::any_of(inputs_.begin(), inputs_.end(), is_on_host) ||
           std::any_of(targets_.begin(), targets_.end(), is_on_host);
}

}  // namespace kiln
