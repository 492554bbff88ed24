// What the operators share: torch's tensors and devices through the stable ABI, and the checks on them.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "common/parallel.h"
#include "quant/layout.h"

namespace humming {

using torch::stable::Tensor;
using Sizes = std::span<const int64_t>;

#ifdef HUMMING_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// The same shape with another last dimension.
inline std::vector<int64_t> with_columns(Sizes sizes, int64_t columns) {
  std::vector<int64_t> result(sizes.begin(), sizes.end());
  result.back() = columns;
  return result;
}

struct Device {
  int32_t type, index;

  bool operator==(const Device&) const = default;
  bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }
};

int32_t torch_dtype(FloatType type);  // one-byte floats travel as uint8

// A named tensor's properties, fetched once. It borrows from the tensor, which must outlive it.
struct Argument {
  const char* name;
  AtenTensorHandle handle;
  Sizes sizes, strides;
  int32_t dtype;
  Device device;
  char* data;
  int64_t extent;  // bytes from the first element to the end of the last, 0 if there is none

  enum Access { kRead, kWrite };
  Argument(const char* name, const Tensor& tensor, Access access = kRead);

  int64_t numel() const;
  bool is_contiguous() const;
  int misalignment(int bytes) const { return reinterpret_cast<uintptr_t>(data) & (bytes - 1); }  // for a power of two

  // Checks device, dtype and shape. The format, if there is one, is named in the message as the reason.
  void require(int32_t dtype, Sizes sizes, const Argument& on_device_of, const std::optional<Format>& format) const;
  void require(int32_t dtype, std::initializer_list<int64_t> sizes, const Argument& on_device_of,
               const Format& format) const {
    require(dtype, Sizes(sizes.begin(), sizes.size()), on_device_of, format);
  }
};

inline std::optional<Argument> optional_argument(const char* name, const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(Argument(name, *tensor)) : std::nullopt;
}

std::string describe(Sizes sizes);
std::string describe_dtype(int32_t dtype);

// The stride between rows, if all dimensions but the last merge into one. The second also wants adjacent columns.
std::optional<int64_t> leading_stride(const Argument& tensor);
std::optional<int64_t> row_stride(const Argument& tensor);

bool is_same_view(const Argument& first, const Argument& second);

// The columns of one buffer may be shared out among `out` and an input.
void require_apart_from_itself(const Argument& out);
void require_apart(const Argument& out, const Argument& input);

void require_packed_memory(const Argument& weight);  // contiguous, and aligned to 16 bytes

Tensor allocate(Sizes sizes, int32_t dtype, Device device);
inline Tensor allocate(std::initializer_list<int64_t> sizes, int32_t dtype, Device device) {
  return allocate(Sizes(sizes.begin(), sizes.size()), dtype, device);
}
Tensor contiguous_copy(const Argument& source, Device device, std::optional<int32_t> dtype = {});
void copy(AtenTensorHandle destination, AtenTensorHandle source);

// Memory that lasts for one call. torch's allocator reuses it only for later work on the same stream.
class Temporaries {
 public:
  explicit Temporaries(Device device) : device_(device) {}

  void* bytes(size_t count) { return keep(allocate({int64_t(count)}, aoti_torch_dtype_uint8(), device_)); }
  void* copy_of(const Argument& tensor, std::optional<int32_t> dtype = {}) {
    return keep(contiguous_copy(tensor, device_, dtype));
  }

 private:
  void* keep(Tensor tensor) { return tensors_.emplace_back(std::move(tensor)).mutable_data_ptr(); }

  Device device_;
  std::vector<Tensor> tensors_;
};

void check_columns(const InputFormat& format, int64_t k);  // against the limit and the Hadamard block

// Checks n and k against the format's limits. `k_blocks` is that of a weight with no column order.
PackedShape checked_shape(const Format& format, int64_t n, int64_t k);

// The size of the packed `weight_scale`.
inline int table_words(const Format& format, const PackedShape& shape) {
  return kRowTables * shape.padded_n() + (format.reordered ? shape.padded_k() : 0);
}

// Checks that the two tensors are what repack returns for this format and shape, or a stack of `experts` such.
PackedWeight checked_packed_weight(const Argument& weight, const Argument& weight_scale, int64_t format, int64_t n,
                                   int64_t k, int64_t experts = 0);

// Makes a tensor's GPU the current one while it lives. Refuses it in a build without kernels.
class CudaScope {
 public:
  explicit CudaScope(const Argument& tensor);
  void* stream() const { return stream_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_;
};

void parallel_for(int64_t count, int64_t grain, const RangeBody& body);  // a ParallelFor on torch's threads

}  // namespace humming
