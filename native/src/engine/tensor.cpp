#include "engine/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>

namespace kiln {
namespace {

constexpr DType kDTypes[] = {
    {KILN_BOOL, "bool", 1, false},      {KILN_INT8, "int8", 1, false},
    {KILN_UINT8, "uint8", 1, false},    {KILN_INT16, "int16", 2, false},
    {KILN_UINT16, "uint16", 2, false},  {KILN_INT32, "int32", 4, false},
    {KILN_UINT32, "uint32", 4, false},  {KILN_INT64, "int64", 8, false},
    {KILN_UINT64, "uint64", 8, false},  {KILN_FLOAT16, "float16", 2, true},
    {KILN_FLOAT32, "float32", 4, true}, {KILN_FLOAT64, "float64", 8, true},

};

[[noreturn]] void overflow() {
    fail(KILN_ERROR_INPUT, "The shapes are too large: a size does not fit in 64 bits.\nPass smaller inputs.");
}

template <class To, class From>
To bit_cast(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

// Not every compiler has a type for it.
struct Float16 {
    static constexpr int kFraction = 10, kBias = 15;
    static constexpr int kDropped = 52 - kFraction;
    static constexpr uint64_t kInfinity = 0x7c00;
    uint16_t bits;

    // Rounds to nearest even.
    explicit Float16(double value) {
        const double size = std::fabs(value);
        auto wide = bit_cast<uint64_t>(size);
        if (std::isnan(value)) {
            wide = kInfinity | 1U << (kFraction - 1);
        } else if (size < power_of_two(1 - kBias)) {
            wide = static_cast<uint64_t>(std::nearbyint(size * power_of_two(kBias - 1 + kFraction)));
        } else {
            wide += (uint64_t{1} << (kDropped - 1)) - 1 + (wide >> kDropped & 1);
            wide = std::min((wide >> kDropped) - (uint64_t{1023 - kBias} << kFraction), kInfinity);
        }
        bits = static_cast<uint16_t>(wide | (std::signbit(value) ? 0x8000 : 0));
    }

    explicit operator double() const {
        const uint64_t size = bits & 0x7fff;
        double value = bit_cast<double>((size + (uint64_t{1023 - kBias} << kFraction)) << kDropped);
        if (size >> kFraction == 0) value = static_cast<double>(size) * power_of_two(1 - kBias - kFraction);
        if (size >= kInfinity) value = size == kInfinity ? INFINITY : NAN;
        return bit_cast<double>(bit_cast<uint64_t>(value) | uint64_t{bits} >> 15 << 63);
    }

    static double power_of_two(int exponent) { return bit_cast<double>(uint64_t(exponent + 1023) << 52); }
};

// A byte of a file may be neither 0 nor 1, which a C++ `bool` must not be.
struct Flag {
    uint8_t byte;
    explicit Flag(double value) : byte(value != 0) {}
    explicit operator double() const { return byte != 0; }
};

template <class Function>
void with_type(kiln_dtype id, void* data, Function function) {
    switch (id) {
        case KILN_BOOL: return function(static_cast<Flag*>(data));
        case KILN_INT8: return function(static_cast<int8_t*>(data));
        case KILN_UINT8: return function(static_cast<uint8_t*>(data));
        case KILN_INT16: return function(static_cast<int16_t*>(data));
        case KILN_UINT16: return function(static_cast<uint16_t*>(data));
        case KILN_INT32: return function(static_cast<int32_t*>(data));
        case KILN_UINT32: return function(static_cast<uint32_t*>(data));
        case KILN_INT64: return function(static_cast<int64_t*>(data));
        case KILN_UINT64: return function(static_cast<uint64_t*>(data));
        case KILN_FLOAT16: return function(static_cast<Float16*>(data));

        case KILN_FLOAT32: return function(static_cast<float*>(data));
        default: return function(static_cast<double*>(data));
    }
}

template <class To, class From>
To convert(From value) {
    if constexpr (std::is_integral_v<From> && std::is_arithmetic_v<To>) {
        return static_cast<To>(value);
    } else if constexpr (std::is_integral_v<To>) {
        const auto wide = static_cast<double>(value);
        if (wide >= 0x1p63 && wide < 0x1p64) return static_cast<To>(static_cast<uint64_t>(wide));
        return static_cast<To>(std::fabs(wide) < 0x1p63 ? static_cast<int64_t>(wide) : INT64_MIN);
    } else {
        return static_cast<To>(static_cast<double>(value));
    }
}

// Goes through a type that holds every value of the source, so that there is one rounding.
template <class Wide>
void cast_through(const Tensor& source, const Tensor& target) {
    constexpr int64_t kChunk = 1024;
    Wide chunk[kChunk] = {};
    for (int64_t start = 0, total = count(source.shape); start < total; start += kChunk) {
        const int64_t length = std::min(kChunk, total - start);
        with_type(source.dtype->id, source.data, [&](auto* from) {
            for (int64_t i = 0; i < length; ++i) chunk[i] = convert<Wide>(from[start + i]);
        });
        with_type(target.dtype->id, target.data, [&](auto* to) {
            using To = std::remove_pointer_t<decltype(to)>;
            for (int64_t i = 0; i < length; ++i) to[start + i] = convert<To>(chunk[i]);
        });
    }
}

}  // namespace

const DType* find_dtype(kiln_dtype id) {
    for (const DType& dtype : kDTypes) {
        if (dtype.id == id) return &dtype;
    }
    return nullptr;
}

const DType* find_dtype(std::string_view name) {
    for (const DType& dtype : kDTypes) {
        if (dtype.name == name) return &dtype;
    }
    return nullptr;
}

int64_t add(int64_t a, int64_t b) {
    if (__builtin_add_overflow(a, b, &a)) overflow();
    return a;
}

int64_t multiply(int64_t a, int64_t b) {
    if (__builtin_mul_overflow(a, b, &a)) overflow();
    return a;
}

int64_t count(const Shape& shape) {
    if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
    int64_t product = 1;
    for (const int64_t size : shape) product = multiply(product, size);
    return product;
}

Tensor Tensor::allocate(const DType* dtype, Shape shape) {
    constexpr size_t kHugePage = 2 << 20;
    Tensor tensor{dtype, std::move(shape)};
    const bool is_large = tensor.bytes() >= 2 * kHugePage;
    const std::align_val_t alignment{is_large ? kHugePage : 64};
    tensor.data = ::operator new(tensor.bytes(), alignment);
    tensor.owner.reset(tensor.data, [alignment](void* data) { ::operator delete(data, alignment); });
    // Faults on small pages take a third of the time of a load. The system may decline this advice.
    if (is_large) madvise(tensor.data, tensor.bytes() / kHugePage * kHugePage, MADV_HUGEPAGE);
    return tensor;
}

Tensor cast(const Tensor& source, const DType* dtype) {
    if (source.dtype == dtype) return source;
    Tensor target = Tensor::allocate(dtype, source.shape);
    const bool is_wide = source.dtype->id == KILN_INT64 || source.dtype->id == KILN_UINT64;
    if (source.dtype->is_float || (!is_wide && dtype->is_float)) {
        cast_through<double>(source, target);
    } else if (source.dtype->id == KILN_UINT64) {
        cast_through<uint64_t>(source, target);
    } else {
        cast_through<int64_t>(source, target);
    }
    return target;
}

}  // namespace kiln
