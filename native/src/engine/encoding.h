// BF16, FP8 and integers of four bits, which an engine file holds as bits in unsigned integers.
#pragma once

#include "engine/tensor.h"

namespace kiln {

// The type that holds the format's values. Null unless `bits` is the one that holds its bits.
const DType* decoded_dtype(std::string_view format, const DType* bits);

// Values of four bits come as one flat run, two for each byte.
Shape decoded_shape(std::string_view format, const Shape& shape);

// `decoded_dtype` must not be null.
Tensor decode(const Tensor& bits, std::string_view format);

}  // namespace kiln
