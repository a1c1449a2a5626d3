#include "engine/header.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

namespace kiln {
namespace {

using Json = nlohmann::json;

constexpr int kMaxNesting = 400;  // a formula of the greatest depth takes 256 levels

// A value, and the way to it from the root.
struct Node {
    const Json& value;
    const std::vector<std::string_view>& blobs;
    const Node* parent = nullptr;
    std::string_view key = {};
    size_t index = 0;

    std::string path() const {
        if (!parent) return "the header";
        const std::string own = key.empty() ? std::to_string(index) : std::string(key);
        return parent->parent ? parent->path() + '.' + own : own;
    }

    [[noreturn]] void refuse(std::string_view problem, Arguments arguments = {}) const {
        fail(KILN_ERROR_FILE, "{} {}", {path(), format(problem, arguments)});
    }

    void expect(bool fits) const {
        if (!fits) refuse("cannot be '{}'", {value.dump(-1, ' ', true).substr(0, 40)});
    }

    // Which of `words` the value is.
    template <class Enum>
    Enum choice(std::initializer_list<std::string_view> words, int first = 0) const {
        expect(value.is_string());
        const auto* found = std::find(words.begin(), words.end(), value.get_ref<const std::string&>());
        expect(found != words.end());
        return static_cast<Enum>(first + (found - words.begin()));
    }

    // Which of several records it is. One with no tag is the first.
    int tag(std::initializer_list<std::string_view> tags) const {
        expect(value.is_object());
        const auto found = value.find("$");
        return found == value.end() || found->is_null() ? 0
                                                        : Node{*found, blobs, this, "$"}.choice<int>(tags);
    }
};

// An object with fixed fields. `end` refuses those that were not asked for.
class Record {
public:
    explicit Record(const Node& node) : node_(node) { node.expect(node.value.is_object()); }

    template <class T>
    Record& need(const char* name, T&& target) {
        read(required(name), target);
        return *this;
    }

    template <class T>
    Record& may(const char* name, T&& target) {
        return node_.value.contains(name) ? need(name, target) : *this;
    }

    Node required(const char* name) {
        const auto found = node_.value.find(name);
        if (found == node_.value.end()) node_.refuse("lacks the field '{}'", {name});
        known_.emplace_back(name);
        return {*found, node_.blobs, &node_, name};
    }

    void end() const {
        if (known_.size() == node_.value.size()) return;
        for (const auto& entry : node_.value.get_ref<const Json::object_t&>()) {
            if (entry.first != "$" && std::find(known_.begin(), known_.end(), entry.first) == known_.end()) {
                node_.refuse("has the unknown field '{}'", {entry.first});
            }
        }
    }

private:
    const Node& node_;
    std::vector<std::string_view> known_;
};

// Parts that only the Python runtime uses. They are checked, and dropped.
struct Layer {};
struct AnyObject {};

void read(const Node& node, AnyObject& /*unused*/) { node.expect(node.value.is_object()); }

void read(const Node& node, bool& flag) {
    node.expect(node.value.is_boolean());
    flag = node.value.get<bool>();
}

void read(const Node& node, int64_t& number) {
    node.expect(node.value.is_number_integer());
    const bool is_huge = node.value.is_number_unsigned() && node.value.get<uint64_t>() > INT64_MAX;
    number = is_huge ? INT64_MAX : node.value.get<int64_t>();
}

void read(const Node& node, double& number) {
    node.expect(node.value.is_number());
    number = node.value.get<double>();
}

void read(const Node& node, std::string& text) {
    node.expect(node.value.is_string());
    text = node.value.get_ref<const std::string&>();
}

void read(const Node& node, Bytes& bytes) {
    int64_t index = 0;
    read(node, index);
    if (static_cast<uint64_t>(index) >= node.blobs.size()) {
        node.refuse("refers to blob {} of {}", {index, node.blobs.size()});
    }
    bytes.view = node.blobs[index];
}

template <class T>
void read(const Node& node, std::vector<T>& items) {
    node.expect(node.value.is_array());
    items.reserve(node.value.size());
    for (const Json& item : node.value.get_ref<const Json::array_t&>()) {
        const Node child{item, node.blobs, &node, {}, items.size()};
        read(child, items.emplace_back());
    }
}

template <class T>
void read(const Node& node, std::map<std::string, T>& items) {
    node.expect(node.value.is_object());
    for (const auto& [key, item] : node.value.get_ref<const Json::object_t&>()) {
        read(Node{item, node.blobs, &node, key}, items[key]);
    }
}

template <class T>
void read(const Node& node, std::optional<T>& item) {
    if (!node.value.is_null()) read(node, item.emplace());
}

void read(const Node& node, Setting& setting) {
    const auto take = [&](const Json& item) {
        if (item.is_number()) setting.numbers.push_back(item.get<double>());
        if (item.is_boolean()) setting.numbers.push_back(item.get<bool>());
    };
    setting.is_null = node.value.is_null();
    if (node.value.is_string()) read(node, setting.text);
    for (const auto& entry : node.value.items()) {
        const Json& item = entry.value();
        if (item.is_array()) setting.rows.push_back(item.size());
        if (item.is_string()) {
            setting.names[entry.key()] = item.get<std::string>();
        } else {
            std::for_each(item.begin(), item.end(), take);
        }
    }
}

void read(const Node& node, BlobEntry& blob) {
    Record(node).need("size", blob.size).need("sha256", blob.sha256).may("inflated", blob.inflated).end();
}

void read(const Node& node, Tensor& tensor) {
    std::string dtype;
    Bytes blob;
    Record(node).need("dtype", dtype).need("shape", tensor.shape).need("blob", blob).end();
    tensor.dtype = find_dtype(dtype);
    if (!tensor.dtype) node.refuse("has the element type '{}'", {dtype});
    bool is_sane = tensor.shape.size() <= kMaxRank;
    auto extent = static_cast<double>(tensor.dtype->size);
    for (const int64_t size : tensor.shape) {
        is_sane = is_sane && 0 <= size && size < int64_t{1} << 40;
        extent *= static_cast<double>(std::max<int64_t>(size, 1));
    }
    if (!is_sane || extent >= 0x1p63 || tensor.bytes() != blob.view.size()) {
        node.refuse("has shape {} but {} bytes", {tensor.shape, blob.view.size()});
    }
    tensor.data = const_cast<char*>(blob.view.data());
}

void read(const Node& node, Size& size) {
    if (node.value.is_object()) {
        Record record(node);
        size.kind = record.required("op").choice<Size::Kind>({"+", "*", "//", "%", "min", "max", "<=", "=="},
                                                             Size::kAdd);
        record.need("args", size.args).end();
    } else if (node.value.is_string()) {
        size.kind = Size::kName;
        read(node, size.name);
    } else {
        read(node, size.number);
    }
}

void read(const Node& node, Transform& step) {
    Record record(node);
    step.kind = record.required("kind").choice<Transform::Kind>({"reshape", "transpose", "pad", "crop",
                                                                 "flip", "cast", "toggle_sign", "decode",
                                                                 "subtract", "multiply"});
    record.may("numbers", step.numbers).may("dtype", step.dtype).may("table", step.table).end();
}

void read(const Node& node, Weight& weight) {
    Record(node).need("source", weight.source).may("steps", weight.steps).may("rest", weight.rest).end();
}

void read(const Node& node, ShapeRange& range) {
    Record(node).need("min", range.min).need("opt", range.opt).need("max", range.max).end();
}

void read(const Node& node, TensorSpec& spec) {
    Record record(node);
    record.need("name", spec.name).need("dtype", spec.dtype).need("shape", spec.shape);
    record.may("range", spec.range).end();
}

void read(const Node& node, Layer& /*unused*/) {
    Record record(node);
    for (const char* name : {"name", "op", "precision", "device"}) record.need(name, std::string());
    record.may("macs", int64_t()).may("reason", std::string()).may("output_type", std::string());
    record.may("weight_type", std::string()).end();
}

void read(const Node& node, OnnxGraph& graph) {
    Record(node).need("model", graph.model).need("weights", graph.weights).end();
}

void read(const Node& node, std::variant<Session, OperatorCall>& step) {
    Record record(node);
    if (node.tag({"Session", "OperatorCall"}) == 0) {
        Session& session = step.emplace<Session>();
        record.need("graph", session.graph).may("signed", session.signed_graph).may("probe", session.probe);
    } else {
        OperatorCall& call = step.emplace<OperatorCall>();
        record.need("layer", call.layer).need("domain", std::string()).need("op", call.op);
        for (const char* name : {"inputs", "outputs", "dtypes"}) record.need(name, Names());
        record.need("attributes", AnyObject()).need("constants", call.constants);
        record.need("tensor_attributes", call.tensor_attributes);
    }
    record.end();
}

void read(const Node& node, CpuPlan& plan) {
    Record record(node);
    record.need("steps", plan.steps).need("outputs", plan.outputs);
    record.may("layers", std::vector<Layer>()).may("arena", int64_t()).end();
}

void read(const Node& node, Kernel& kernel) {
    Record record(node);
    record.need("name", kernel.name).need("cubin", kernel.cubin).need("threads", kernel.threads);
    record.need("shared_bytes", kernel.shared_bytes).may("early_start", kernel.early_start).end();
}

void read(const Node& node, Port& port) {
    Record record(node);
    record.need("name", port.name).need("dtype", port.dtype).need("shape", port.shape);
    record.may("found", port.found).end();
}

void read(const Node& node, Scratch& scratch) {
    Record(node).need("nbytes", scratch.nbytes).need("above", scratch.above).end();
}

void read(const Node& node, LaunchArgument& argument) {
    Record record(node);
    argument.kind = static_cast<LaunchArgument::Kind>(node.tag({"Pointer", "Integer", "Null", "TensorMap"}));
    if (argument.has_buffer()) record.need("buffer", argument.buffer);
    if (argument.kind == LaunchArgument::kTensorMap) {
        record.need("sizes", argument.sizes).need("strides", argument.strides).need("box", argument.box);
    }
    if (argument.kind == LaunchArgument::kInteger) record.need("value", argument.value);
    record.end();
}

void read(const Node& node, Persistence& persistence) {
    Record(node).need("per_processor", persistence.per_processor).need("step", persistence.step).end();
}

void read(const Node& node, Launch& launch) {
    Record record(node);
    record.need("kernel", launch.kernel).need("blocks", launch.blocks).need("args", launch.args);
    record.may("tactic", std::string()).may("when", launch.when).may("persistence", launch.persistence).end();
}

void read(const Node& node, Task& task) {
    Record record(node);
    record.need("layers", task.layers).need("launches", task.launches).need("after", task.after);
    record.may("macs", task.macs).may("traffic", task.traffic).may("precision", std::string()).end();
}

void read(const Node& node, InputLevels& levels) {
    bool divides = false;
    Record record(node);
    record.need("factor", levels.factor).need("shift", levels.shift).need("after", levels.after);
    record.may("divides", divides).end();
}

void read(const Node& node, QuantizedInput& form) {
    Record(node).need("levels", form.levels).need("index", form.index).need("task", form.task).end();
}

void read(const Node& node, Condition& condition) {
    Record(node).need("holds", condition.holds).need("message", condition.message).end();
}

void read(const Node& node, std::variant<GpuSegment, CpuSegment>& segment) {
    Record record(node);
    if (node.tag({"GpuSegment", "CpuSegment"}) == 0) {
        GpuSegment& gpu = segment.emplace<GpuSegment>();
        record.need("inputs", gpu.inputs).need("outputs", gpu.outputs).need("constants", gpu.constants);
        record.need("scratch", gpu.scratch).need("tasks", gpu.tasks).need("conditions", gpu.conditions);
        record.may("late_conditions", gpu.late_conditions)
            .may("ceiling", gpu.ceiling)
            .may("batch", gpu.batch)
            .may("quantized_input", gpu.quantized_input);
    } else {
        CpuSegment& cpu = segment.emplace<CpuSegment>();
        record.need("inputs", cpu.inputs).need("outputs", cpu.outputs).need("plan", cpu.plan);
    }
    record.end();
}

void read(const Node& node, CudaPlan& plan) {
    Record record(node);
    record.need("target", plan.target).need("kernels", plan.kernels).need("segments", plan.segments);
    record.need("outputs", plan.outputs).need("layers", std::vector<Layer>()).need("memory", Dims());
    record.may("tuned_on", std::string()).may("cuda_version", plan.cuda_version);
    record.may("vision", plan.vision).end();
}

void read_report(const Node& node, EngineData& data) {
    node.expect(node.value.is_object());
    data.report = node.value.dump();
    const auto calibration = node.value.find("calibration");
    if (calibration == node.value.end() || !calibration->contains("inputs")) return;
    for (const auto& entry : calibration->at("inputs").items()) {
        const Json& range = entry.value();
        if (range.is_array() && !range.empty() && range[0].is_number()) {
            data.calibrated_minima[entry.key()] = range[0].get<double>();
        }
    }
}

void read(const Node& node, EngineData& data) {
    Record record(node);
    record.need("inputs", data.inputs).need("outputs", data.outputs).need("precision", data.precision);
    record.need("graph", data.graph).need("tensors", data.tensors).need("cpu", data.cpu);
    record.need("cuda", data.cuda).may("preprocess", data.preprocess).may("metadata", data.metadata);
    read_report(record.required("report"), data);
    std::optional<Bytes> tokenizer;  // only the Python runtime takes text
    record.may("head", data.head).may("tokenizer", tokenizer).end();
}

// Bounds the recursion of what follows. Also replaces the lone surrogates with which Python spells a file
// name that is not UTF-8, since the parser refuses them.
void screen(std::string& text) {
    const auto surrogate = [&](size_t at) {  // 0x36 for the first of a pair, 0x37 for the second
        const bool is_escape = at + 6 <= text.size() && text.compare(at, 2, "\\u") == 0;
        return is_escape ? std::strtol(text.substr(at + 2, 4).c_str(), nullptr, 16) >> 10 : 0;
    };
    int depth = 0;
    bool is_quoted = false;
    for (size_t at = 0; at < text.size(); ++at) {
        const char c = text[at];
        if (c == '\\') {
            const auto half = surrogate(at);
            if (half == 0x36 && surrogate(at + 6) == 0x37) {
                at += 6;
            } else if (half == 0x36 || half == 0x37) {
                text.replace(at + 2, 4, "fffd");
            }
            ++at;
        } else if (c == '"') {
            is_quoted = !is_quoted;
        } else if (!is_quoted) {
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
            require(depth <= kMaxNesting, "its header is nested too deeply");
        }
    }
}

}  // namespace

EngineData read_header(std::string text, const BlobReader& read_blobs) {
    screen(text);
    const Json json = Json::parse(text, nullptr, false);
    require(!json.is_discarded(), "its header is not JSON");
    std::vector<std::string_view> blobs;
    const Node root{json, blobs};
    Record record(root);
    std::vector<BlobEntry> table;
    record.need("blobs", table);
    const Node engine = record.required("engine");
    record.end();
    blobs = read_blobs(table);
    EngineData data;
    read(engine, data);
    return data;
}

}  // namespace kiln
