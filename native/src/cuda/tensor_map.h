// A kernel argument through which Hopper's tensor memory accelerator (TMA) reads a buffer.
#pragma once

#include "cuda/driver.h"
#include "engine/schema.h"

namespace kiln::cuda {

class EncodedMap {
public:
    EncodedMap(const LaunchArgument& argument, const Dims& dims);

    // Gives the bytes that the kernel takes. The driver makes them again only if the buffer has moved.
    TensorMap* pointed_at(Address buffer);

private:
    TensorMap encoded_{};
    Address buffer_ = 0;
    std::vector<uint64_t> sizes_, strides_;
    std::vector<uint32_t> box_;
};

}  // namespace kiln::cuda
