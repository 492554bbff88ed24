// The operators repack, unpack and dequantize, and the private one that decodes a band for the backward pass.
#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <vector>

#include "bindings/passes.h"
#include "quant/band.h"

namespace humming {
namespace {

StridedMatrix as_matrix(const Argument& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides.size() > 1 ? tensor.strides[1] : 0};
}

int32_t zero_point_dtype(const Format& format) {
  return format.zero_point == ZeroPoint::kFloat ? torch_dtype(format.dtype) : aoti_torch_dtype_int32();
}

std::optional<Argument> present_if(bool expected, const char* name, const std::optional<Tensor>& tensor,
                                   const Format& format) {
  HUMMING_REQUIRE(tensor.has_value() == expected, name,
                  expected ? " must be a tensor, got None" : " must be None, got a tensor",
                  " (format: ", format.describe(), ")");
  return expected ? std::optional(Argument(name, *tensor)) : std::nullopt;
}

// Returns the number of k-blocks that the order fills.
int check_column_order(const Argument& order, const Argument& weight, const Format& format, int k) {
  const int64_t length = order.sizes.size() == 1 ? order.sizes[0] : 0;
  HUMMING_REQUIRE(length >= k && length <= kMaxFeatures && length % kBlockK == 0,
                  "column_order must be a vector whose length is a multiple of ", kBlockK, " from k = ", k, " to ",
                  kMaxFeatures, ", got shape ", describe(order.sizes));
  order.require(aoti_torch_dtype_int32(), {length}, weight, format);
  const Tensor on_host = contiguous_copy(order, {aoti_torch_device_type_cpu(), -1});
  std::vector<int> uses(k);
  for (const int32_t column : std::span(static_cast<const int32_t*>(on_host.const_data_ptr()), length)) {
    if (column >= 0 && column < k) ++uses[column];
  }
  for (int column = 0; column < k; ++column) {
    HUMMING_REQUIRE(uses[column] == 1, "column_order must hold each column below k = ", k, " once, got column ", column,
                    " ", uses[column], " times");
  }
  return length / kBlockK;
}

// Packing marks a row that it could not fold with a base of zero.
void check_folded(const Argument& tables, const PackedShape& shape) {
  const Tensor on_host = contiguous_copy(tables, {aoti_torch_device_type_cpu(), -1});
  const float* bases = static_cast<const float*>(on_host.const_data_ptr()) + kBase * shape.padded_n();
  for (int row = 0; row < shape.n; ++row) {
    HUMMING_REQUIRE(bases[row] != 0, "weight_scale must span at most 2^", kFoldRange,
                    " over a row's non-zero groups to be folded, got more in row ", row,
                    "; clear the format's folded bit");
  }
}

std::tuple<Tensor, Tensor> repack(const Tensor& weight, const Tensor& weight_scale,
                                  const std::optional<Tensor>& zero_point, const std::optional<Tensor>& weight_scale_2,
                                  const std::optional<Tensor>& column_order, int64_t format_code, int64_t n,
                                  int64_t k) {
  const Format format = Format::decode(format_code);
  PackedShape shape = checked_shape(format, n, k);
  const Argument codes("weight", weight), scales("weight_scale", weight_scale);
  const auto zeros = present_if(format.zero_point != ZeroPoint::kNone, "zero_point", zero_point, format);
  const auto second = present_if(format.second_scale != SecondScale::kNone, "weight_scale_2", weight_scale_2, format);
  const auto order = present_if(format.reordered, "column_order", column_order, format);
  if (order) shape.k_blocks = check_column_order(*order, codes, format, shape.k);

  const StandardShape standard = standard_shape(format, shape);
  const int32_t int32 = aoti_torch_dtype_int32();
  codes.require(int32, {n, standard.code_words}, codes, format);
  scales.require(torch_dtype(format.scale_type), {standard.scale_rows, standard.groups}, codes, format);
  if (zeros) zeros->require(zero_point_dtype(format), {standard.zero_rows, standard.groups}, codes, format);
  if (second) second->require(aoti_torch_dtype_float32(), {standard.second_scales}, codes, format);

  const Tensor tiles =
      allocate({shape.row_blocks(), shape.k_blocks, tile_layout(format).bytes() / 4}, int32, codes.device);
  const Tensor tables = allocate({table_words(format, shape)}, int32, codes.device);
  const auto or_absent = [](const std::optional<Argument>& tensor) {
    return tensor ? as_matrix(*tensor) : StridedMatrix{};
  };
  run_job(Repack{{as_matrix(codes), as_matrix(scales), or_absent(zeros), or_absent(second), or_absent(order)},
                 checked_packed_weight({"weight", tiles}, {"weight_scale", tables}, format_code, n, k)},
          codes);
  if (format.folded) check_folded({"weight_scale", tables}, shape);
  return {tiles, tables};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> unpack(const Tensor& weight, const Tensor& weight_scale,
                                                          int64_t format_code, int64_t n, int64_t k) {
  const Argument tiles("weight", weight);
  const PackedWeight packed = checked_packed_weight(tiles, {"weight_scale", weight_scale}, format_code, n, k);
  const Format& format = packed.format;
  const StandardShape standard = standard_shape(format, packed.shape);
  const int32_t int32 = aoti_torch_dtype_int32();
  const auto allocate_if = [&](bool present, std::initializer_list<int64_t> sizes, int32_t dtype) {
    return present ? allocate(sizes, dtype, tiles.device) : allocate({0}, dtype, tiles.device);
  };
  const Tensor codes = allocate({n, standard.code_words}, int32, tiles.device);
  const Tensor scales = allocate({standard.scale_rows, standard.groups}, torch_dtype(format.scale_type), tiles.device);
  const Tensor zeros = allocate_if(format.zero_point != ZeroPoint::kNone, {standard.zero_rows, standard.groups},
                                   zero_point_dtype(format));
  const Tensor second =
      allocate_if(format.second_scale != SecondScale::kNone, {standard.second_scales}, aoti_torch_dtype_float32());
  const Tensor order = allocate_if(format.reordered, {standard.columns}, int32);
  const Tensor positions = allocate_if(format.reordered, {k}, int32);

  const auto output = [](const Tensor& tensor) { return as_matrix({"result", tensor, Argument::kWrite}); };
  run_job(Unpack{packed,
                 {output(codes), output(scales), output(zeros), output(second), output(order)},
                 static_cast<int32_t*>(positions.mutable_data_ptr())},
          tiles);
  return {codes, scales, zeros, second, order};
}

Tensor dequantize(const Tensor& weight, const Tensor& weight_scale, int64_t format, int64_t n, int64_t k,
                  bool float32) {
  const Argument tiles("weight", weight);
  const PackedWeight packed = checked_packed_weight(tiles, {"weight_scale", weight_scale}, format, n, k);
  const FloatType type = float32 ? FloatType::kFloat32 : packed.format.dtype;
  const Tensor result = allocate({n, k}, torch_dtype(type), tiles.device);
  if (float32 || packed.order || k % kBandRun) {
    run_job(Dequantize{packed, result.mutable_data_ptr(), type}, tiles);
  } else {
    auto* halves = static_cast<uint16_t*>(result.mutable_data_ptr());
    run_job(DecodeBand{packed, 1, 0, 0, int(n), 0, int(k), halves, type}, tiles);
  }
  return result;
}

// Decodes some k-blocks of each weight of a stack, as [weights, n, columns] of 16 bits. The second result is empty if
// the columns are in their source's order. Otherwise it is [weights, columns], and has each one's source column. Either
// way, what is not from 0 to k - 1 is padding.
std::tuple<Tensor, Tensor> dequantize_band(const Tensor& weight, const Tensor& weight_scale, int64_t format, int64_t n,
                                           int64_t k, int64_t first_block, int64_t blocks) {
  const Argument tiles("weight", weight);
  const int64_t count = tiles.sizes.empty() ? 0 : tiles.sizes[0];
  HUMMING_REQUIRE(count >= 1 && count <= kMostBandWeights, "weight must be a stack of 1 to ", kMostBandWeights,
                  " weights, got shape ", describe(tiles.sizes));
  const PackedWeight packed = checked_packed_weight(tiles, {"weight_scale", weight_scale}, format, n, k, count);
  const PackedShape& shape = packed.shape;
  HUMMING_REQUIRE(first_block >= 0 && blocks >= 1 && blocks <= shape.k_blocks - first_block,
                  "a band must be some of the weight's ", shape.k_blocks, " k-blocks, got ", blocks, " from ",
                  first_block);
  const int first = first_block * kBlockK, columns = blocks * kBlockK;
  const Tensor values = allocate({count, n, columns}, torch_dtype(packed.format.dtype), tiles.device);
  run_job(DecodeBand{packed, int(count), table_words(packed.format, shape), 0, int(n), first, columns,
                     static_cast<uint16_t*>(values.mutable_data_ptr()), packed.format.dtype},
          tiles);
  if (!packed.order) return {values, allocate({0}, aoti_torch_dtype_int32(), tiles.device)};
  Tensor tables = weight_scale;
  const Tensor order = torch::stable::narrow(tables, 1, kRowTables * shape.padded_n() + first, columns);
  return {values, contiguous_copy({"order", order}, tiles.device)};
}

template <class Library>
void implement(Library& library) {
  library.impl("repack", TORCH_BOX(&repack));
  library.impl("unpack", TORCH_BOX(&unpack));
  library.impl("dequantize", TORCH_BOX(&dequantize));
  library.impl("_dequantize_band", TORCH_BOX(&dequantize_band));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def(
      "repack(Tensor weight, Tensor weight_scale, Tensor? zero_point, Tensor? weight_scale_2, Tensor? column_order, "
      "int format, int n, int k) -> (Tensor, Tensor)");
  library.def(
      "unpack(Tensor weight, Tensor weight_scale, int format, int n, int k) -> (Tensor, Tensor, Tensor, Tensor, "
      "Tensor)");
  library.def("dequantize(Tensor weight, Tensor weight_scale, int format, int n, int k, bool float32=True) -> Tensor");
  library.def(
      "_dequantize_band(Tensor weight, Tensor weight_scale, int format, int n, int k, int first_block, int blocks) -> "
      "(Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(humming, CUDA, library) { implement(library); }

}  // namespace humming
