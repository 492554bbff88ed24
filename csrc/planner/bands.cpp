#include "planner/bands.h"

#include <algorithm>

namespace humming {
namespace {

// These follow from published rates of mma.sync, cuBLAS and memory. None was measured on such a GPU.
constexpr int kCrossoverSm100 = 256, kCrossoverSm110 = 512;  // tokens
constexpr double kLeastProducts = 0x1p31;                    // M N K, below which the extra launches cost too much

constexpr int kLog2BandBytes = 27;

bool is_faster(const GemmShape& shape, int arch) {
  if (arch / 10 != 10 && arch / 10 != 11) return false;
  const double products = double(shape.m) * shape.row_blocks * kBlockRows * shape.k_blocks * kBlockK;
  return shape.m > (arch < 110 ? kCrossoverSm100 : kCrossoverSm110) && products >= kLeastProducts;
}

// The size of even parts of `count`. It is a multiple of `least`, and at most `most` if that is not under `least`.
// Where there is room, the parts are whole tiles of cuBLAS.
int part_size(int count, int64_t most, int least) {
  constexpr int kLibraryTile = 256;
  if (count <= most) return count;
  const int unit = most >= kLibraryTile ? kLibraryTile : least;
  const int64_t parts = ceil_div(count, std::max<int64_t>(most / unit, 1) * unit);
  return round_up(ceil_div(count, parts), unit);
}

}  // namespace

bool may_use_bands(int m, int64_t plan) {
  return m > kCrossoverSm100 || Family(plan & ((1 << kPlanFields[0].width) - 1)) == Family::kBands;
}

std::optional<Bands> plan_bands(const GemmShape& shape, int arch, const Plan& request) {
  const Plan plain{.family = request.family,
                   .fast_accumulation = request.fast_accumulation,
                   .log2_band_bytes = request.log2_band_bytes};
  const bool is_legal = request.code() == plain.code() && !shape.experts && !shape.format.is_marlin();
  if (Family(request.family) == Family::kBands) {
    HUMMING_REQUIRE(is_legal, "plan: bands are only for dense products in the packed layout, are not batch-invariant, ",
                    "and have no tiles to force, got ", request.describe());
    HUMMING_REQUIRE(arch == 0 || arch >= 80, "plan: bands need compute capability 8.0 or later, but the kernels for ",
                    "this GPU are for ", arch / 10, ".", arch % 10);
  } else if (request.family || !is_legal || !is_faster(shape, arch)) {
    return {};
  }
  const int64_t bytes = int64_t{1} << (request.log2_band_bytes ? request.log2_band_bytes : kLog2BandBytes);
  const int64_t row_bytes = int64_t{shape.k_blocks} * kBlockK * sizeof(uint16_t);
  const int rows = part_size(shape.row_blocks * kBlockRows, bytes / row_bytes, kBlockRows);
  return Bands{rows, part_size(shape.m, bytes / (rows * sizeof(float)), 1)};
}

}  // namespace humming
