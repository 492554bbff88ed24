// The library's launcher and kernels, unmodified, for EMULATED_ARCH and the first EMULATED_CODECS rows of kCodecs.
#include "instances/kernels.cuh"

#include "launch/dispatch.cu"
#include "launch/gemm.cu"
#include "launch/inputs.cu"
#include "launch/moe.cu"
#include "launch/router.cu"

namespace humming {
namespace {

// Codecs and tiles are independent, so to save compile time only a few codecs get every tile.
constexpr bool is_emulated(int codec, int tile, FloatType dtype) {
  const auto& [spec, set] = kCodecs[codec];
  const TileConfig& entry = kTiles[tile];
  // SM120's other kernels are those of SM89, so its program has only the block-scaled ones.
  if (spec.block_scaled || ptx::kArch == 120) {
    return spec.block_scaled && ptx::kArch == 120 &&
           (dtype == FloatType::kFloat16 || spec.is_a8() || entry.block_m == 16);
  }
  if (codec >= EMULATED_CODECS || (entry.uses_wgmma() && ptx::kArch != 90)) return false;
  if (dtype == FloatType::kBfloat16 && ptx::kArch < 80) return false;
  if (entry.family == Family::kGemv && entry.grouped) {
    return dtype == FloatType::kFloat16 && (codec == 0 || (spec.bits == 3 && set == kGenericA16));
  }
  if (entry.family == Family::kGemv) return dtype == FloatType::kFloat16 || spec.bits == 3 || codec == 0;
  const bool every_tile =
      (spec.kind == CodecKind::kSymmetric && spec.bits == 4 && spec.group == kBlockK) ||
      spec.kind == CodecKind::kInt8 || spec.kind == CodecKind::kInt4AsInt8 || entry.family == Family::kSs ||
      (spec.bits == 4 &&
       (spec.kind == CodecKind::kAnyA8 || (set != kSpecializedA16 && spec.kind == CodecKind::kAffine)));
  const bool first_of_family =
      tile == 0 || kTiles[tile - 1].family != entry.family || kTiles[tile - 1].set != entry.set;
  if (spec.fast) return entry.block_m == (spec.bits == 8 ? 64 : 256) && dtype == FloatType::kFloat16;
  const bool has_global_scale = spec.kind == CodecKind::kNvfp4 && (set == kGenericMarlin || entry.block_m <= 32);
  return (first_of_family && !entry.grouped) || (has_global_scale && entry.grouped && dtype == FloatType::kFloat16) ||
         (every_tile && dtype == FloatType::kFloat16);
}

template <int kIndex>
const void* emulated_kernel() {
  constexpr int kCodec = kIndex / 2 / kTileCount, kTile = kIndex / 2 % kTileCount;
  constexpr auto kType = FloatType(kIndex % 2);
  if constexpr (is_emulated(kCodec, kTile, kType)) return kernel_address<kCodec, kTile, kType>();
  return nullptr;
}

}  // namespace

// The library's own lookup would instantiate every kernel.
template <int kShard>
const void* find_kernel_in_shard(int codec, int tile, FloatType dtype) {
  return emulator::find_kernel(codec, tile, dtype);
}

}  // namespace humming

// Few SMs, so that persistent CTAs take several tiles even of a small product.
const humming::DeviceProfile emulator::kDevice{EMULATED_ARCH, 2,
                                               (EMULATED_ARCH < 80    ? 64
                                                : EMULATED_ARCH < 90  ? 164
                                                : EMULATED_ARCH < 120 ? 228
                                                                      : 100)
                                                   << 10,
                                               EMULATED_ARCH < 80 ? 0 : 1024};

const void* emulator::find_kernel(int codec, int tile, FloatType dtype) {
  using namespace humming;
  static const auto kernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{emulated_kernel<kIndex>()...};
  }(std::make_integer_sequence<int, 2 * kCodecCount * kTileCount>());
  return kernels[2 * (codec * kTileCount + tile) + int(dtype)];
}
