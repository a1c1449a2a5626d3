#include "engine/weights.h"

#include <algorithm>
#include <cstring>

#include "engine/encoding.h"

namespace kiln {
namespace {

constexpr double kMaxPaddedElements = 1 << 26;  // or kMaxPadding times the stored tensor, whichever is more
constexpr double kMaxPadding = 256;
constexpr size_t kMaxParts = 16;

// It cannot overflow, and is exact for every size that passes the checks.
double elements(const Shape& shape) {
    double product = 1;
    for (const int64_t size : shape) product = size ? product * static_cast<double>(size) : 0;
    return product;
}

size_t axis_of(int64_t number, size_t rank) { return number < 0 ? number + rank : number; }

bool are_distinct_axes(const Shape& numbers, size_t rank) {
    std::vector<bool> seen(rank);
    for (const int64_t number : numbers) {
        const size_t axis = axis_of(number, rank);
        if (axis >= rank || seen[axis]) return false;
        seen[axis] = true;
    }
    return true;
}

std::optional<Shape> shape_after(const Transform& step, const Shape& shape) {
    Shape result = step.numbers;
    const size_t rank = shape.size();
    switch (step.kind) {
        case Transform::kReshape:
            if (std::count(result.begin(), result.end(), -1) == 1 && elements(result) < 0) {
                const auto rest = static_cast<int64_t>(elements(shape) / -elements(result));
                *std::find(result.begin(), result.end(), -1) = rest;
            }
            if (elements(result) != elements(shape)) return std::nullopt;
            return result;
        case Transform::kPad:
        case Transform::kCrop:
            if (result.size() != rank) return std::nullopt;
            for (size_t axis = 0; axis < rank; ++axis) {
                if (step.kind == Transform::kCrop) result[axis] = std::min(result[axis], shape[axis]);
                if (step.kind == Transform::kPad && result[axis] < shape[axis]) return std::nullopt;
            }
            return result;
        case Transform::kTranspose:
            if (result.size() != rank || !are_distinct_axes(result, rank)) return std::nullopt;
            for (int64_t& size : result) size = shape[axis_of(size, rank)];
            return result;
        case Transform::kFlip:
            if (!are_distinct_axes(result, rank)) return std::nullopt;
            return shape;
        case Transform::kDecode: return decoded_shape(step.dtype, shape);
        default: return shape;
    }
}

const DType* dtype_after(const Transform& step, const DType* dtype) {
    if (step.kind == Transform::kCast) return find_dtype(step.dtype);
    if (step.kind == Transform::kDecode) return decoded_dtype(step.dtype, dtype);
    if (step.kind != Transform::kToggleSign) return dtype;
    if (dtype->id != KILN_INT8 && dtype->id != KILN_UINT8) return nullptr;
    return find_dtype(dtype->id == KILN_INT8 ? KILN_UINT8 : KILN_INT8);
}

Shape strides_of(const Shape& shape) {
    Shape strides(shape.size(), 1);
    for (size_t axis = shape.size(); axis > 1; --axis)
        strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
    return strides;
}

struct CopyAxis {
    int64_t size, from, to;  // the last two are strides, in elements
};

template <class T>
void copy_axes(const CopyAxis* axis, const CopyAxis* last, const T* from, T* to) {
    const auto [size, from_stride, to_stride] = *axis;
    if (axis != last) {
        for (int64_t i = 0; i < size; ++i)
            copy_axes(axis + 1, last, from + i * from_stride, to + i * to_stride);
    } else if (from_stride == 1 && to_stride == 1) {
        std::copy_n(from, size, to);
    } else {
        for (int64_t i = 0; i < size; ++i) to[i * to_stride] = from[i * from_stride];
    }
}

// Does a transpose, a pad, a crop or a flip: each is a strided copy. Neither tensor may be empty.
void rearrange(const Transform& step, const Tensor& source, const Tensor& target) {
    const size_t rank = source.shape.size();
    const Shape to = strides_of(target.shape), dense = strides_of(source.shape);
    Shape from = dense;
    int64_t start = 0;
    for (size_t i = 0; i < step.numbers.size(); ++i) {
        const size_t axis = axis_of(step.numbers[i], rank);
        if (step.kind == Transform::kTranspose) from[i] = dense[axis];
        if (step.kind == Transform::kFlip) {
            start += (source.shape[axis] - 1) * dense[axis];
            from[axis] = -dense[axis];
        }
    }
    std::vector<CopyAxis> axes{{1, 1, 1}};
    for (size_t i = 0; i < rank; ++i) {
        const CopyAxis next{(step.kind == Transform::kPad ? source : target).shape[i], from[i], to[i]};
        CopyAxis& last = axes.back();
        if (next.size == 1) continue;
        if (last.from == next.from * next.size && last.to == next.to * next.size) {
            last = {last.size * next.size, next.from, next.to};
        } else {
            axes.push_back(next);
        }
    }
    with_element_of_size(source.dtype->size, [&](auto element) {
        using T = decltype(element);
        copy_axes(axes.data(), &axes.back(), source.as<T>() + start, target.as<T>());
    });
}

bool has_table(const Transform& step) { return step.kind >= Transform::kSubtract; }

// Whether the step's table has one entry for each block of an FP32 weight.
bool table_fits(const Transform& step, const Tensor& weight, const Tensors& tensors) {
    const auto table = tensors.find(step.table);
    const size_t rank = weight.shape.size();
    if (table == tensors.end() || weight.dtype->id != KILN_FLOAT32 || rank == 0) return false;
    if (step.numbers.size() != rank || table->second.shape.size() != rank) return false;
    for (size_t axis = 0; axis < rank; ++axis) {
        const int64_t block = step.numbers[axis], size = weight.shape[axis];
        if (block < 1 || table->second.shape[axis] != size / block + (size % block != 0)) return false;
    }
    return true;
}

Tensor combine(const Transform& step, const Tensor& source, const Tensor& stored) {
    const Tensor table = cast(stored, source.dtype);
    Tensor target = Tensor::allocate(source.dtype, source.shape);
    const Shape strides = strides_of(source.shape), table_strides = strides_of(table.shape);
    const int64_t width = source.shape.back(), total = count(source.shape);
    for (int64_t start = 0; start < total; start += width) {
        const float* entries = table.as<float>();
        for (size_t axis = 0; axis + 1 < strides.size(); ++axis)
            entries += start / strides[axis] % source.shape[axis] / step.numbers[axis] * table_strides[axis];
        for (int64_t i = 0; i < width; ++i) {
            const float value = source.as<float>()[start + i], entry = entries[i / step.numbers.back()];
            target.as<float>()[start + i] = step.kind == Transform::kSubtract ? value - entry : value * entry;
        }
    }
    return target;
}

Tensor apply(const Transform& step, Tensor source, const Tensors& tensors) {
    if (has_table(step)) return combine(step, source, tensors.at(step.table));
    const DType* dtype = dtype_after(step, source.dtype);
    const Shape shape = *shape_after(step, source.shape);
    if (step.kind == Transform::kCast) return cast(source, dtype);
    if (step.kind == Transform::kDecode) return decode(source, step.dtype);
    const bool resizes = step.kind == Transform::kPad || step.kind == Transform::kCrop;
    if (step.kind == Transform::kReshape || (resizes && shape == source.shape)) {
        source.shape = shape;
        return source;
    }
    Tensor target = Tensor::allocate(dtype, shape);
    if (step.kind == Transform::kPad) std::memset(target.data, 0, target.bytes());
    if (step.kind == Transform::kToggleSign) {
        const auto* first = source.as<uint8_t>();
        std::transform(first, first + source.bytes(), target.as<uint8_t>(),
                       [](uint8_t x) { return x ^ 128; });
    } else if (source.bytes() && target.bytes()) {
        rearrange(step, source, target);
    }
    return target;
}

}  // namespace

Tensor describe(const Weight& weight, const Tensors& tensors) {
    const auto found = tensors.find(weight.source);
    require(found != tensors.end(), "it lacks the tensor '{}'", {weight.source});
    const Tensor& stored = found->second;
    Tensor result{stored.dtype, stored.shape};
    for (const Transform& step : weight.steps) {
        const std::optional<Shape> shape = step.numbers.size() <= kMaxRank || step.kind >= Transform::kCast
                                               ? shape_after(step, result.shape)
                                               : std::nullopt;
        const DType* dtype = dtype_after(step, result.dtype);
        const auto is_sane = [](int64_t size) { return 0 <= size && size < int64_t{1} << 40; };
        const bool is_covered = !has_table(step) || table_fits(step, result, tensors);
        require(step.table.empty() || tensors.count(step.table), "it lacks the tensor '{}'", {step.table});
        require(dtype && shape && is_covered && std::all_of(shape->begin(), shape->end(), is_sane),
                "a weight of {} {} cannot take the step with {}",
                {result.dtype->name, result.shape, step.numbers});
        require(elements(*shape) <= std::max(kMaxPaddedElements, kMaxPadding * elements(stored.shape)),
                "a weight of shape {} is padded to {}", {stored.shape, *shape});
        result = {dtype, *shape};
    }
    require(weight.rest.size() <= kMaxParts, "a weight has {} further parts", {weight.rest.size()});
    for (const Weight& part : weight.rest) {
        require(part.rest.empty(), "a part of a weight has parts");
        const Tensor own = describe(part, tensors);
        require(own.dtype == result.dtype && !own.shape.empty() && own.shape.size() == result.shape.size() &&
                    std::equal(own.shape.begin() + 1, own.shape.end(), result.shape.begin() + 1),
                "the parts of a weight do not fit together");
        result.shape[0] += own.shape[0];
    }
    return result;
}

Tensor resolve(const Weight& weight, const Tensors& tensors) {
    Tensor tensor = tensors.at(weight.source);
    for (const Transform& step : weight.steps) tensor = apply(step, std::move(tensor), tensors);
    if (weight.rest.empty()) return tensor;
    Tensor joined = Tensor::allocate(tensor.dtype, describe(weight, tensors).shape);
    auto* end = std::copy_n(tensor.as<uint8_t>(), tensor.bytes(), joined.as<uint8_t>());
    for (const Weight& part : weight.rest) {
        const Tensor own = resolve(part, tensors);
        end = std::copy_n(own.as<uint8_t>(), own.bytes(), end);
    }
    return joined;
}

std::string recipe_key(const Weight& weight) {
    std::string key = std::to_string(weight.source.size()) + ':' + weight.source;
    for (const Transform& step : weight.steps) {
        key += format(" {}{}{}:{}", {static_cast<int>(step.kind), step.numbers, step.dtype, step.table});
    }
    for (const Weight& part : weight.rest) key += " + " + recipe_key(part);
    return key;
}

}  // namespace kiln
