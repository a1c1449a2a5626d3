#include "engine/encoding.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kiln {
namespace {

constexpr std::string_view kBFloat16 = "bfloat16", kFloat8 = "float8_e4m3fn";

bool has_four_bits(std::string_view format) { return format == "int4" || format == "uint4"; }

std::array<float, 256> e4m3_values() {
    std::array<float, 256> values{};
    for (int bits = 0; bits < 128; ++bits) {
        const int exponent = bits / 8, significand = bits % 8 + (exponent ? 8 : 0);
        const float size = std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - 10);
        values[bits] = bits == 127 ? NAN : size;
        values[bits + 128] = -values[bits];
    }
    return values;
}

}  // namespace

const DType* decoded_dtype(std::string_view format, const DType* bits) {
    if (bits->id != (format == kBFloat16 ? KILN_UINT16 : KILN_UINT8)) return nullptr;
    if (format == kBFloat16 || format == kFloat8) return find_dtype(KILN_FLOAT32);
    return has_four_bits(format) ? find_dtype(format == "int4" ? KILN_INT8 : KILN_UINT8) : nullptr;
}

Shape decoded_shape(std::string_view format, const Shape& shape) {
    return has_four_bits(format) ? Shape{multiply(2, count(shape))} : shape;
}

Tensor decode(const Tensor& bits, std::string_view format) {
    Tensor values = Tensor::allocate(decoded_dtype(format, bits.dtype), decoded_shape(format, bits.shape));
    const int64_t total = count(values.shape);
    if (format == kBFloat16) {
        std::transform(bits.as<uint16_t>(), bits.as<uint16_t>() + total, values.as<uint32_t>(),
                       [](uint32_t half) { return half << 16; });
    } else if (format == kFloat8) {
        static const std::array<float, 256> table = e4m3_values();
        std::transform(bits.as<uint8_t>(), bits.as<uint8_t>() + total, values.as<float>(),
                       [](uint8_t byte) { return table[byte]; });
    } else {
        const int sign = format == "int4" ? 8 : 0;
        for (int64_t i = 0; i < total; ++i) {
            const int nibble = bits.as<uint8_t>()[i / 2] >> (i % 2 * 4) & 15;
            values.as<uint8_t>()[i] = static_cast<uint8_t>((nibble ^ sign) - sign);
        }
    }
    return values;
}

}  // namespace kiln
