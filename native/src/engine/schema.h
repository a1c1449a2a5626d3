// What an engine holds. The dataclasses of `tensorkiln.engine` have the same names, and say what each means.
#pragma once

#include <optional>
#include <variant>

#include "engine/tensor.h"

namespace kiln {

using Names = std::vector<std::string>;
using Indices = std::vector<int64_t>;
using Dims = std::map<std::string, int64_t>;

// A blob. Its memory belongs to the `EngineFile`.
struct Bytes {
    std::string_view view;
};

// A number, the name of a dynamic dimension, or a formula.
struct Size {
    enum Kind { kNumber, kName, kAdd, kMultiply, kDivide, kModulo, kMin, kMax, kAtMost, kEqual };
    Kind kind = kNumber;
    int64_t number = 0;
    std::string name = {};
    std::vector<Size> args = {};
};

int64_t evaluate(const Size& size, const Dims& dims);
Shape evaluate(const std::vector<Size>& sizes, const Dims& dims);

struct Transform {
    enum Kind { kReshape, kTranspose, kPad, kCrop, kFlip, kCast, kToggleSign, kDecode, kSubtract, kMultiply };
    Kind kind = kReshape;
    Shape numbers;
    std::string dtype, table;
};

struct Weight {
    std::string source;
    std::vector<Transform> steps;
    std::vector<Weight> rest = {};
};

struct ShapeRange {
    Shape min, opt, max;
};

struct TensorSpec {
    std::string name, dtype;
    std::optional<std::vector<Size>> shape;  // of numbers and names
    std::optional<ShapeRange> range;
};

struct OnnxGraph {
    Bytes model;
    std::map<std::string, Weight> weights;
};

struct Session {
    OnnxGraph graph;
    std::optional<OnnxGraph> signed_graph;
    Bytes probe;
};

struct OperatorCall {
    std::string layer, op;
    std::map<std::string, Weight> constants, tensor_attributes;
};

struct CpuPlan {
    std::vector<std::variant<Session, OperatorCall>> steps;
    Names outputs;
};

struct Kernel {
    std::string name;
    Bytes cubin;
    int64_t threads = 0, shared_bytes = 0;
    bool early_start = false;
};

struct Port {
    std::string name, dtype;
    std::vector<Size> shape;
    Indices found;
};

struct Scratch {
    Size nbytes;
    Indices above;
};

struct LaunchArgument {
    enum Kind { kPointer, kInteger, kNull, kTensorMap };
    Kind kind = kNull;
    int64_t buffer = 0;
    Size value;
    std::vector<Size> sizes, strides;
    Indices box;

    bool has_buffer() const { return kind == kPointer || kind == kTensorMap; }
};

struct Persistence {
    int64_t per_processor = 0, step = 0;
};

struct Launch {
    int64_t kernel = 0;
    Size blocks;
    std::vector<LaunchArgument> args;
    Size when{Size::kNumber, 1};
    std::optional<Persistence> persistence;
};

struct Task {
    Names layers;
    std::vector<Launch> launches;
    Indices after;
    Size macs, traffic;
};

struct Condition {
    Size holds;
    std::string message;
};

// Checked, but used only by Python's `predict`.
struct InputLevels {
    double factor = 1, shift = 0;
    int64_t after = 0;
};

struct QuantizedInput {
    InputLevels levels;
    int64_t index = 0;
    Task task;
};

struct GpuSegment {
    std::vector<Port> inputs, outputs;
    std::vector<Weight> constants;
    std::vector<Scratch> scratch;
    std::vector<Task> tasks;
    std::vector<Condition> conditions;
    Names late_conditions;
    std::optional<int64_t> ceiling;
    std::string batch;
    std::optional<QuantizedInput> quantized_input;
};

struct CpuSegment {
    Names inputs, outputs;
    CpuPlan plan;
};

struct CudaPlan {
    std::string target;
    std::vector<Kernel> kernels;
    std::vector<std::variant<GpuSegment, CpuSegment>> segments;
    Names outputs;
    int64_t cuda_version = 13;
    std::vector<Kernel> vision;  // checked, but launched only by Python's `predict`
};

// The entries of a JSON object that the schema leaves open. A list of numbers is flattened.
struct Setting {
    std::string text;
    std::vector<double> numbers;
    std::vector<size_t> rows;  // the lengths of the inner lists, in a list of lists
    std::map<std::string, std::string> names;
    bool is_null = false;
};
using Settings = std::map<std::string, Setting>;

struct EngineData {
    std::vector<TensorSpec> inputs, outputs;
    std::string precision;
    OnnxGraph graph;
    Tensors tensors;
    CpuPlan cpu;
    std::vector<CudaPlan> cuda;
    std::string report;                               // as JSON
    std::map<std::string, double> calibrated_minima;  // of the inputs, from the report
    std::optional<Settings> preprocess, head;
    std::map<std::string, std::string> metadata;
};

}  // namespace kiln
