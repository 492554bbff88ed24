#include "bindings/arguments.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "quant/packing.h"

// Only CUDA builds of torch have this. Weak, it lets us build against any torch and load under any other.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError aoti_torch_get_current_cuda_stream(int32_t,
                                                                                                          void**);

namespace humming {
namespace {

std::string describe(Device device) {
  if (device.is_cuda()) return concat("cuda:", device.index);
  return device.type == aoti_torch_device_type_cpu() ? "cpu" : concat("a device of type ", device.type);
}

// True unless each dimension steps over everything that those with smaller strides cover.
bool may_overlap_itself(const Argument& tensor) {
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    int64_t covered = 0;
    for (size_t other = 0; other < tensor.sizes.size(); ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        covered += (tensor.sizes[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] <= covered) return true;
  }
  return false;
}

bool may_overlap(const Argument& out, const Argument& input) {
  if (std::max(out.data, input.data) >= std::min(out.data + out.extent, input.data + input.extent)) return false;
  if (input.dtype != out.dtype || out.sizes.empty() || input.sizes.empty()) return true;
  // Different columns of one buffer interleave without touching.
  const std::optional<int64_t> stride = row_stride(out);
  if (!stride || stride != row_stride(input)) return true;
  const int64_t element_bytes = aoti_torch_dtype_element_size(out.dtype);
  const int64_t pitch = *stride * element_bytes, offset = ((out.data - input.data) % pitch + pitch) % pitch;
  return offset < input.sizes.back() * element_bytes || offset + out.sizes.back() * element_bytes > pitch;
}

int32_t usable_gpu(const Argument& tensor) {
  if (!kWithCuda || !aoti_torch_get_current_cuda_stream) {
    throw std::runtime_error(concat(tensor.name, " is on ", describe(tensor.device),
                                    ", but this build of Humming has no CUDA kernels. ", kRebuildHint));
  }
  return tensor.device.index;
}

}  // namespace

int32_t torch_dtype(FloatType type) {
  if (type == FloatType::kFloat16) return aoti_torch_dtype_float16();
  if (type == FloatType::kBfloat16) return aoti_torch_dtype_bfloat16();
  return type == FloatType::kFloat32 ? aoti_torch_dtype_float32() : aoti_torch_dtype_uint8();
}

std::string describe(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += concat(text.empty() ? "" : ", ", size);
  return concat("[", text, "]");
}

std::string describe_dtype(int32_t dtype) {
  const std::pair<int32_t, const char*> names[] = {{aoti_torch_dtype_float16(), "float16"},
                                                   {aoti_torch_dtype_bfloat16(), "bfloat16"},
                                                   {aoti_torch_dtype_float32(), "float32"},
                                                   {aoti_torch_dtype_float64(), "float64"},
                                                   {aoti_torch_dtype_uint8(), "uint8"},
                                                   {aoti_torch_dtype_int8(), "int8"},
                                                   {aoti_torch_dtype_int16(), "int16"},
                                                   {aoti_torch_dtype_int32(), "int32"},
                                                   {aoti_torch_dtype_int64(), "int64"},
                                                   {aoti_torch_dtype_bool(), "bool"},
                                                   {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn"},
                                                   {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"}};
  for (const auto& [known, name] : names) {
    if (known == dtype) return name;
  }
  return torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(dtype));
}

Argument::Argument(const char* name, const Tensor& tensor, Access access) : name(name), handle(tensor.get()) {
  HUMMING_REQUIRE(tensor.defined(), name, " must be a tensor, got None");
  const auto tensor_sizes = tensor.sizes();
  int64_t* tensor_strides;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(handle, &tensor_strides));
  sizes = {tensor_sizes.data(), tensor_sizes.size()};
  strides = {tensor_strides, sizes.size()};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle, &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle, &device.type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle, &device.index));

  int64_t last = 0, storage_bytes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  const int64_t element_bytes = aoti_torch_dtype_element_size(dtype);
  extent = std::ranges::count(sizes, 0) ? 0 : (last + 1) * element_bytes;
  // Sharding and offloading libraries shrink the storage under a tensor, which keeps its shape.
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(handle, &storage_bytes));
  const int64_t needed = extent ? tensor.storage_offset() * element_bytes + extent : 0;
  HUMMING_REQUIRE(needed <= storage_bytes, name, " needs a storage of ", needed, " bytes, got ", storage_bytes);
  data = static_cast<char*>(access == kWrite ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()));
}

int64_t Argument::numel() const { return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies()); }

bool Argument::is_contiguous() const {
  int64_t dense_stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0; dense_stride *= sizes[dim]) {
    if (sizes[dim] != 1 && strides[dim] != dense_stride) return false;
  }
  return true;
}

void Argument::require(int32_t expected_dtype, Sizes expected_sizes, const Argument& on_device_of,
                       const std::optional<Format>& format) const {
  const auto reason = [&] { return format ? concat(" (format: ", format->describe(), ")") : ""; };
  HUMMING_REQUIRE(device == on_device_of.device, name, " must be on the device of ", on_device_of.name, ", ",
                  describe(on_device_of.device), ", got ", describe(device));
  HUMMING_REQUIRE(dtype == expected_dtype, name, " must have dtype ", describe_dtype(expected_dtype), ", got ",
                  describe_dtype(dtype), reason());
  HUMMING_REQUIRE(std::ranges::equal(sizes, expected_sizes), name, " must have shape ", describe(expected_sizes),
                  ", got ", describe(sizes), reason());
}

std::optional<int64_t> leading_stride(const Argument& tensor) {
  int64_t stride = tensor.sizes.back(), rows = 1;
  for (size_t dim = tensor.sizes.size() - 1; dim-- > 0; rows *= tensor.sizes[dim]) {
    if (tensor.sizes[dim] == 1) continue;
    if (rows == 1) stride = tensor.strides[dim];
    if (tensor.strides[dim] != stride * rows) return std::nullopt;
  }
  return stride;
}

std::optional<int64_t> row_stride(const Argument& tensor) {
  return tensor.sizes.back() == 1 || tensor.strides.back() == 1 ? leading_stride(tensor) : std::nullopt;
}

bool is_same_view(const Argument& first, const Argument& second) {
  if (first.data != second.data || !std::ranges::equal(first.sizes, second.sizes)) return false;
  for (size_t dim = 0; dim < first.sizes.size(); ++dim) {
    if (first.sizes[dim] > 1 && first.strides[dim] != second.strides[dim]) return false;
  }
  return true;
}

void require_apart_from_itself(const Argument& out) {
  HUMMING_REQUIRE(out.extent == 0 || !may_overlap_itself(out), out.name, " must not overlap itself, got shape ",
                  describe(out.sizes), " with strides ", describe(out.strides));
}

void require_apart(const Argument& out, const Argument& input) {
  HUMMING_REQUIRE(!may_overlap(out, input), out.name, " must not overlap ", input.name,
                  ", got views of the same memory");
}

void require_packed_memory(const Argument& weight) {
  HUMMING_REQUIRE(weight.is_contiguous(), weight.name, " must be contiguous, got strides ", describe(weight.strides));
  HUMMING_REQUIRE(weight.misalignment(16) == 0, weight.name, " must be aligned to 16 bytes, got an address that is ",
                  weight.misalignment(16), " past that; clone it");
}

Tensor allocate(Sizes sizes, int32_t dtype, Device device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device.type, device.index, &handle)) {
    // The stable ABI does not pass torch's own exception on.
    throw std::runtime_error(concat("could not allocate ", describe_dtype(dtype), " ", describe(sizes), " on ",
                                    describe(device), ", most likely because it is out of memory"));
  }
  return Tensor(handle);
}

void copy(AtenTensorHandle destination, AtenTensorHandle source) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(destination, source, /*non_blocking=*/0));
}

Tensor contiguous_copy(const Argument& source, Device device, std::optional<int32_t> dtype) {
  Tensor result = allocate(source.sizes, dtype.value_or(source.dtype), device);
  copy(result.get(), source.handle);
  return result;
}

void check_columns(const InputFormat& format, int64_t k) {
  HUMMING_REQUIRE(k >= 1 && k <= kMaxFeatures, "k must be from 1 to ", kMaxFeatures, ", got ", k);
  const int block = 1 << format.log2_hadamard;
  HUMMING_REQUIRE(k % block == 0, "k must be a multiple of the Hadamard block, ", block, ", got ", k);
}

PackedShape checked_shape(const Format& format, int64_t n, int64_t k) {
  HUMMING_REQUIRE(n >= 1 && n <= kMaxFeatures, "n must be from 1 to ", kMaxFeatures, ", got ", n);
  check_columns(format.input, k);
  HUMMING_REQUIRE(format.input.type != InputType::kInt8 || k <= kMaxInt8Columns, "k must be at most ", kMaxInt8Columns,
                  " under int8 activations, whose sums have 32 bits, got ", k);
  return {int(n), int(k), int(ceil_div(k, kBlockK))};
}

PackedWeight checked_packed_weight(const Argument& weight, const Argument& weight_scale, int64_t format_code, int64_t n,
                                   int64_t k, int64_t experts) {
  const Format format = Format::decode(format_code);
  PackedShape shape = checked_shape(format, n, k);
  if (format.reordered && weight.sizes.size() >= 3) {
    shape.k_blocks = std::clamp<int64_t>(weight.sizes.end()[-2], shape.k_blocks, kMaxFeatures / kBlockK);
  }
  const int32_t int32 = aoti_torch_dtype_int32();
  const int64_t tile_sizes[] = {experts, shape.row_blocks(), shape.k_blocks, tile_layout(format).bytes() / 4};
  const int64_t table_sizes[] = {experts, table_words(format, shape)};
  weight.require(int32, Sizes(tile_sizes).subspan(!experts), weight, format);
  weight_scale.require(int32, Sizes(table_sizes).subspan(!experts), weight, format);
  require_packed_memory(weight);
  require_packed_memory(weight_scale);
  const auto* tables = reinterpret_cast<const float*>(weight_scale.data);
  const auto* order = reinterpret_cast<const int32_t*>(tables + kRowTables * shape.padded_n());
  return {format, shape, reinterpret_cast<const uint32_t*>(weight.data), tables, format.reordered ? order : nullptr};
}

// torch's guard, unlike cudaSetDevice, goes back to the previous GPU without opening a context on it.
CudaScope::CudaScope(const Argument& tensor) : guard_(usable_gpu(tensor)) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(tensor.device.index, &stream_));
}

void parallel_for(int64_t count, int64_t grain, const RangeBody& body) {
  torch::stable::parallel_for(0, count, grain, body);
}

}  // namespace humming
