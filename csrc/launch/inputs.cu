// Launches the kernels that prepare activations.
#include <algorithm>
#include <map>

#include "launch/inputs.h"
#include "quant/input_kernels.cuh"

namespace humming {
namespace {

bool is_aligned(const void* data, int64_t stride_bytes, int rows) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && (rows == 1 || stride_bytes % 16 == 0);
}

// Whether quantize_rows or normalize_rows can do the pass.
bool is_plain(const InputParams& p) {
  const InputFormat& format = p.format;
  const bool only_rounds = p.activation.is_identity() && format.log2_hadamard == 0 && !format.zero_point &&
                           (format.is_quantized() || p.x.norm.weight) && !format.is_fp4();
  const bool whole = (p.columns | p.padded_columns) % kPlainValues == 0 && p.aligned_source && p.aligned_result;
  const int most_columns = p.x.norm.weight ? kThreadValues * kMostInputThreads : kPlainValues * kMostPlainThreads;
  return only_rounds && whole && format.scale != InputScale::kTensor && p.padded_columns <= most_columns;
}

// The grid of process_vectors, if that kernel can do the pass and is the faster one.
std::optional<Grid> vector_grid(const InputParams& p) {
  constexpr int kThreads = 256, kShortRow = 512, kManyRows = 4096;
  const InputFormat& format = p.format;
  const bool is_usual = !format.log2_hadamard && !format.zero_point && !format.is_fp4() && !p.x.norm.weight &&
                        format.scale != InputScale::kTensor;
  const bool whole =
      p.columns % kVectorValues == 0 && p.padded_columns % std::max(format.group_size(), kVectorValues) == 0;
  const bool pays = p.activation.gating == Gating::kSplit || (p.activation.is_identity() && format.is_quantized() &&
                                                              p.columns <= kShortRow && p.rows >= kManyRows);
  const int row_threads = p.padded_columns / kVectorValues;
  const int64_t threads = int64_t{p.rows} * round_up(row_threads, 32);
  if (!is_usual || !whole || !p.aligned_source || !p.aligned_result || !pays || threads > INT32_MAX) return {};
  if (!format.is_quantized() || format.scale != InputScale::kToken) {
    return Grid{dim3(ceil_div(int64_t{p.rows} * row_threads, kThreads)), kThreads};
  }
  if (row_threads > kMostPlainThreads) return {};
  return Grid{dim3(p.rows), round_up(row_threads, 32), 32 * sizeof(uint32_t)};
}

Grid row_grid(int rows, int threads) {
  constexpr int kEnoughThreads = 1 << 19;
  threads = round_up(threads, 32);
  return {dim3(std::min(rows, kEnoughThreads / threads)), threads, 32 * sizeof(uint2)};
}

void launch_pass(const InputPass& pass, RowUse use, const Launcher& launcher, const AllocateScratch& allocate) {
  const int result_bytes = pass.writes_codes ? 1 : pass.format.element_bytes();
  InputParams p{pass, use, is_aligned(pass.x.data, 2 * pass.x.stride, pass.rows),
                is_aligned(pass.result, result_bytes * pass.result_stride, pass.rows)};
  const int needed = ceil_div(pass.padded_columns, kThreadValues);
  if (const std::optional<Grid> grid = vector_grid(p)) {
    return launcher.run(p.activation.is_identity() ? process_vectors<false> : process_vectors<true>, *grid, p);
  }
  if (is_plain(p)) {
    if (pass.x.norm.weight) return launcher.run(normalize_rows, row_grid(pass.rows, needed), p);
    // One chunk is quicker. With more threads than this, it would not fit where the planner leaves room for two chunks.
    constexpr int kMostOneChunkThreads = 384;
    if (needed <= kMostOneChunkThreads) return launcher.run(quantize_rows<1>, row_grid(pass.rows, needed), p);
    return launcher.run(quantize_rows<2>, row_grid(pass.rows, ceil_div(needed, 2)), p);
  }
  p.chunks = ceil_div(needed, kMostInputThreads);
  Grid grid = row_grid(pass.rows, ceil_div(needed, p.chunks));
  if (pass.format.is_fp4()) return launcher.run(pass.x.has_codes ? widen_codes : process_inputs<true>, grid, p);
  if (pass.format.is_quantized() && pass.format.scale == InputScale::kTensor) {
    grid.ctas.x = p.magnitude_count = std::min(pass.rows, kEnoughCtas / 4);
    p.magnitudes = static_cast<uint32_t*>(allocate(p.magnitude_count * sizeof(uint32_t)));
    p.measures = true;
    launcher.run(process_inputs<false>, grid, p);
    p.measures = false;
  }
  launcher.run(process_inputs<false>, grid, p);
}

// Normalizes, rotates and quantizes into scratch, in whole k-blocks. Rows of 4-bit codes are widened.
Inputs process(const Preparation& job, const Launcher& launcher, const AllocateScratch& allocate) {
  const Format& format = job.weight.format;
  const int columns = round_up(job.weight.shape.k, kBlockK), size = format.input.group_size();
  const int stride = job.takes_codes ? Fp4Row(format.input, columns).bytes : columns;
  const size_t code_bytes = size_t(job.rows) * stride * (job.takes_codes ? 1 : format.input.element_bytes());
  const size_t scale_count = format.input.is_rounded() ? size_t(job.rows) * format.input.groups(columns) : 0;
  char* scratch = static_cast<char*>(allocate(code_bytes + scale_count * sizeof(float)));

  // The scales of a group lie side by side, since a GEMM fetches them for many tokens at once.
  InputScales scales{reinterpret_cast<float*>(scratch + code_bytes), format.input.scale != InputScale::kTensor,
                     size ? job.rows : 0};
  const bool has_token_scales = job.x.has_codes && format.input.type == InputType::kNvfp4;
  if (format.input.scale == InputScale::kStatic || has_token_scales) scales = job.x.scales;
  launch_pass({.format = format.input,
               .dtype = format.dtype,
               .rows = job.rows,
               .columns = job.weight.shape.k,
               .x = job.x,
               .result = scratch,
               .result_stride = stride,
               .padded_columns = columns,
               .scales = scales,
               .writes_codes = job.takes_codes},
              job.use, launcher, allocate);
  return {scratch, stride, true, scales, job.x.zero_point, {}, job.takes_codes};
}

PreparedInputs describe(const Preparation& job, const Inputs& x, int columns, int element_bytes) {
  return {static_cast<const char*>(x.data), (job.rows > 1 ? x.stride : round_up(columns, kVectorBytes)) * element_bytes,
          columns * element_bytes, x.scales, x.zero_point};
}

}  // namespace

const DeviceProfile& profile_of(int device) {
  thread_local std::map<int, DeviceProfile> profiles;
  if (const auto found = profiles.find(device); found != profiles.end()) return found->second;
  const void* kernels[] = {
      reinterpret_cast<const void*>(quantize_rows<1>),      reinterpret_cast<const void*>(quantize_rows<2>),
      reinterpret_cast<const void*>(normalize_rows),        reinterpret_cast<const void*>(process_vectors<false>),
      reinterpret_cast<const void*>(process_vectors<true>), reinterpret_cast<const void*>(process_inputs<false>),
      reinterpret_cast<const void*>(process_inputs<true>),  reinterpret_cast<const void*>(widen_codes)};
  const DeviceProfile profile = device_profile(device, kernels[0]);
  for (const void* kernel : kernels) allow_all_shared_memory(kernel, profile);  // so that they share SMs with GEMMs
  return profiles.emplace(device, profile).first->second;
}

void process_inputs_cuda(const InputPass& pass, int device, void* stream, const AllocateScratch& allocate) {
  launch_pass(pass, {}, {static_cast<cudaStream_t>(stream), profile_of(device).has_clusters()}, allocate);
}

std::optional<PreparedInputs> inputs_in_place(const Preparation& job, int element_bytes) {
  const PreparedInputs x = describe(job, job.x, job.weight.shape.k, element_bytes);
  if (!is_aligned(x.data, x.stride, job.rows) || x.stride < x.bytes || x.stride > kMaxRowBytes ||
      x.bytes % job.granule != 0)
    return {};
  return x;
}

PreparedInputs prepare_inputs(const Preparation& job, const Launcher& launcher, const AllocateScratch& allocate) {
  const PackedWeight& weight = job.weight;
  const InputFormat& format = weight.format.input;
  const int element_bytes = format.element_bytes();
  Inputs x = job.x;
  HUMMING_REQUIRE(!x.quantized || (job.rows - 1) * x.scales.row_stride <= kMaxRowBytes / 4,
                  "the rows of x_scale must span at most ", kMaxRowBytes / 4, " elements, got ", job.rows,
                  " rows that are ", x.scales.row_stride, " apart");
  if (job.takes_codes) {
    if (!x.has_codes) x = process(job, launcher, allocate);
    return {static_cast<const char*>(x.data), x.stride, Fp4Row(format, weight.shape.k).scales_at, x.scales};
  }
  if (x.has_codes || (!x.quantized && (format.is_rounded() || format.log2_hadamard || x.norm.weight))) {
    x = process(job, launcher, allocate);
    if (!weight.order) return describe(job, x, x.stride, element_bytes);
  } else if (const auto unchanged = inputs_in_place(job, element_bytes); unchanged && !weight.order) {
    return *unchanged;
  }

  const RowUse use = weight.order ? job.use : RowUse{};
  const int rows = use.experts ? job.rows * use.top_k : job.rows, columns = weight.shape.padded_k();
  void* staged = allocate(size_t(rows) * columns * element_bytes);
  const StagingParams p{
      x.data, x.stride,       weight.order,          job.order_stride,           use, static_cast<uint32_t*>(staged),
      rows,   weight.shape.k, weight.order_length(), columns * element_bytes / 4};
  const int across = ceil_div(p.row_words, kStagingThreads);
  const Grid grid{dim3(across, std::min(rows, ceil_div(kEnoughCtas, across))), kStagingThreads};
  launcher.run(element_bytes == 1 ? stage_inputs<uint8_t> : stage_inputs<uint16_t>, grid, p);
  x.data = staged;
  x.stride = columns;
  PreparedInputs result = describe(job, x, columns, element_bytes);
  result.per_route = use.experts;
  return result;
}

}  // namespace humming
