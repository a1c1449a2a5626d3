#include "cuda/tensor_map.h"

namespace kiln::cuda {

EncodedMap::EncodedMap(const LaunchArgument& argument, const Dims& dims)
    : box_(argument.box.begin(), argument.box.end()) {
    for (const Size& size : argument.sizes) sizes_.push_back(evaluate(size, dims));
    for (const Size& stride : argument.strides) strides_.push_back(evaluate(stride, dims));
}

TensorMap* EncodedMap::pointed_at(Address buffer) {
    constexpr int kBytes = 0, kNotInterleaved = 0, kL2Of128Bytes = 2, kZeroFill = 0;
    constexpr uint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    if (buffer == buffer_) return &encoded_;
    const int swizzle = static_cast<int>(box_[0] / 64 + 1);  // for rows of 32, 64 or 128 bytes
    void* address = reinterpret_cast<void*>(buffer);         // NOLINT(performance-no-int-to-ptr)
    KILN_CUDA(cuTensorMapEncodeTiled, &encoded_, kBytes, static_cast<uint32_t>(box_.size()), address,
              sizes_.data(), strides_.data(), box_.data(), kEveryElement, kNotInterleaved, swizzle,
              kL2Of128Bytes, kZeroFill);
    buffer_ = buffer;
    return &encoded_;
}

}  // namespace kiln::cuda
