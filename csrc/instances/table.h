// The kernels that are built: each codec with each tile of its set. Those for 16-bit activations exist for both types.
// The order of the rows numbers the kernels, and breaks the planner's ties.
#pragma once

#include <algorithm>

#include "gemm/tile_config.h"

namespace humming {
namespace table {

using enum CodecKind;
using enum Family;

struct CodecRow {
  CodecSpec spec;
  TileSet set;
};

// clang-format off
// A format takes the first codec that reads it.
constexpr CodecRow kCodecs[] = {
    {{.kind = kSymmetric, .bits = 4, .group = 128}, kSpecializedA16},
    {{.kind = kSymmetric, .bits = 4, .group = 32}, kSpecializedA16},
    {{.kind = kAffine, .bits = 4, .group = 128}, kSpecializedA16},
    {{.kind = kSymmetric, .bits = 3, .group = 128}, kSpecializedA16},
    {{.kind = kSymmetric, .bits = 2, .group = 64}, kSpecializedA16},
    {{.kind = kMinifloat, .bits = 8, .group = 128}, kSpecializedA16},
    {{.kind = kNvfp4, .bits = 4, .group = 16}, kSpecializedA16},
    {{.kind = kMxfp4, .bits = 4, .group = 32}, kSpecializedA16},
    {{.kind = kAffine, .bits = 1, .group = 16}, kGenericA16},
    {{.kind = kAffine, .bits = 2, .group = 16}, kGenericA16},
    {{.kind = kAffine, .bits = 3, .group = 16}, kGenericA16},
    {{.kind = kAffine, .bits = 4, .group = 16}, kGenericA16},
    {{.kind = kAffine, .bits = 5, .group = 16}, kGenericA16},
    {{.kind = kAffine, .bits = 6, .group = 16}, kGenericA16},
    {{.kind = kAffine, .bits = 7, .group = 16}, kGenericA16},
    {{.kind = kAffine, .bits = 8, .group = 16}, kGenericA16},
    {{.kind = kMinifloat, .bits = 3, .group = 16}, kGenericA16},
    {{.kind = kMinifloat, .bits = 4, .group = 16}, kGenericA16},
    {{.kind = kMinifloat, .bits = 5, .group = 16}, kGenericA16},
    {{.kind = kMinifloat, .bits = 6, .group = 16}, kGenericA16},
    {{.kind = kMinifloat, .bits = 7, .group = 16}, kGenericA16},
    {{.kind = kMinifloat, .bits = 8, .group = 16}, kGenericA16},
    {{.kind = kE4m3, .bits = 8, .group = 128}, kSpecializedA8},
    {{.kind = kInt8, .bits = 8, .group = 128}, kSpecializedA8},
    {{.kind = kInt4AsE4m3, .bits = 4, .group = 128}, kSpecializedA8},
    {{.kind = kInt4AsInt8, .bits = 4, .group = 128}, kSpecializedA8},
    {{.kind = kFoldedMxfp4, .bits = 4, .group = 128}, kSpecializedA8},
    {{.kind = kFoldedMxfp4, .bits = 4, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 1, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 2, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 3, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 4, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 5, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 6, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 7, .group = 16}, kGenericA8},
    {{.kind = kAnyA8, .bits = 8, .group = 16}, kGenericA8},
    {{.kind = kE4m3, .bits = 8, .group = 128, .fast = true}, kFastW8},
    {{.kind = kFoldedMxfp4, .bits = 4, .group = 128, .fast = true}, kFastW4},
    {{.kind = kInt4AsE4m3, .bits = 4, .group = 128, .fast = true}, kFastW4},
    {{.kind = kAnyA8, .bits = 4, .group = 32, .fast = true}, kFastW4},
    {{.kind = kSymmetric, .bits = 4, .group = 128, .layout = Layout::kMarlin}, kSpecializedA16},
    {{.kind = kAffine, .bits = 4, .group = 128, .layout = Layout::kMarlin}, kSpecializedA16},
    {{.kind = kSymmetric, .bits = 4, .group = 128, .layout = Layout::kMarlinUneven}, kUnevenMarlin},
    {{.kind = kAffine, .bits = 4, .group = 32, .layout = Layout::kMarlin}, kGenericMarlin},
    {{.kind = kAffine, .bits = 8, .group = 32, .layout = Layout::kMarlin}, kGenericMarlin},
    {{.kind = kMinifloat, .bits = 8, .group = 32, .layout = Layout::kMarlin}, kGenericMarlin},
    {{.kind = kNvfp4, .bits = 4, .group = 16, .layout = Layout::kMarlin}, kGenericMarlin},
    {{.kind = kMxfp4, .bits = 4, .group = 32, .layout = Layout::kMarlin}, kGenericMarlin},
    {{.kind = kSymmetric, .bits = 8, .group = 128, .layout = Layout::kMarlinUneven}, kUnevenMarlin},
    {{.kind = kE4m3, .bits = 8, .group = 128, .block_scaled = true}, kSm120},
    {{.kind = kE4m3, .bits = 8, .group = 32, .block_scaled = true}, kSm120},
    {{.kind = kNvfp4, .bits = 4, .group = 16, .block_scaled = true}, kSm120},
    {{.kind = kMxfp4, .bits = 4, .group = 32, .block_scaled = true}, kSm120},
};

constexpr TileConfig kTiles[] = {
    {.set = kSpecializedA16, .family = kRs, .block_m = 8, .registers = 64, .wgmmas_per_commit = 4},
    {.set = kSpecializedA16, .family = kRs, .block_m = 16, .registers = 96, .wgmmas_per_commit = 4},
    {.set = kSpecializedA16, .family = kRs, .block_m = 32, .registers = 96, .wgmmas_per_commit = 4},
    {.set = kSpecializedA16, .family = kRs, .block_m = 64, .registers = 96, .wgmmas_per_commit = 4},
    {.set = kSpecializedA16, .family = kRs, .block_m = 112, .m_step = 16, .min_m = 80, .registers = 128,
     .wgmmas_per_commit = 4},
    {.set = kSpecializedA16, .family = kRs, .block_m = 128, .registers = 128, .wgmmas_per_commit = 4},
    {.set = kSpecializedA16, .family = kRs, .block_m = 256, .m_step = 16, .min_m = 144, .registers = 168,
     .wgmmas_per_commit = 4, .consumer_registers = 232, .producer_registers = 40},
    {.set = kSpecializedA16, .family = kMma, .block_m = 16, .registers = 128},
    {.set = kSpecializedA16, .family = kMma, .block_m = 32, .registers = 128},
    {.set = kSpecializedA16, .family = kMma, .block_m = 64, .registers = 168},
    {.set = kSpecializedA16, .family = kMma, .block_m = 128, .registers = 255},
    {.set = kSpecializedA16, .family = kRs, .block_m = 32, .grouped = true, .m_step = 8, .registers = 80, .wgmmas_per_commit = 4,
     .consumer_registers = 96, .producer_registers = 48},
    {.set = kSpecializedA16, .family = kRs, .block_m = 64, .grouped = true, .m_step = 16, .registers = 80, .wgmmas_per_commit = 2,
     .consumer_registers = 96, .producer_registers = 48},
    {.set = kSpecializedA16, .family = kRs, .block_m = 160, .grouped = true, .m_step = 16, .registers = 128, .wgmmas_per_commit = 4,
     .consumer_registers = 152, .producer_registers = 56},
    {.set = kSpecializedA16, .family = kMma, .block_m = 16, .grouped = true, .m_step = 16, .registers = 128},
    {.set = kSpecializedA16, .family = kMma, .block_m = 64, .grouped = true, .m_step = 32, .registers = 168},

    {.set = kGenericA16, .family = kRs, .block_m = 16, .registers = 96, .wgmmas_per_commit = 4},
    {.set = kGenericA16, .family = kRs, .block_m = 32, .registers = 96, .wgmmas_per_commit = 4},
    {.set = kGenericA16, .family = kRs, .block_m = 64, .registers = 96, .wgmmas_per_commit = 2},
    {.set = kGenericA16, .family = kRs, .block_m = 128, .m_step = 32, .min_m = 96, .registers = 128,
     .wgmmas_per_commit = 2},
    {.set = kGenericA16, .family = kRs, .block_m = 256, .m_step = 64, .min_m = 192, .registers = 168,
     .wgmmas_per_commit = 4, .consumer_registers = 232, .producer_registers = 40},
    {.set = kGenericA16, .family = kMma, .block_m = 16, .registers = 128},
    {.set = kGenericA16, .family = kMma, .block_m = 64, .registers = 255},
    {.set = kGenericA16, .family = kRs, .block_m = 128, .grouped = true, .m_step = 32, .registers = 128, .wgmmas_per_commit = 2,
     .consumer_registers = 152, .producer_registers = 56},
    {.set = kGenericA16, .family = kMma, .block_m = 32, .grouped = true, .m_step = 32, .registers = 168},

    {.set = kSpecializedA8, .family = kRs, .block_m = 8, .registers = 64, .wgmmas_per_commit = 2},
    {.set = kSpecializedA8, .family = kRs, .block_m = 16, .registers = 64, .wgmmas_per_commit = 2},
    {.set = kSpecializedA8, .family = kRs, .block_m = 32, .registers = 80, .wgmmas_per_commit = 2},
    {.set = kSpecializedA8, .family = kRs, .block_m = 64, .registers = 128, .wgmmas_per_commit = 2},
    {.set = kSpecializedA8, .family = kRs, .block_m = 128, .m_step = 16, .min_m = 80, .registers = 128,
     .wgmmas_per_commit = 2, .consumer_registers = 152, .producer_registers = 56},
    {.set = kSpecializedA8, .family = kRs, .block_m = 128, .registers = 168, .wgmmas_per_commit = 2,
     .consumer_registers = 232, .producer_registers = 40},
    {.set = kSpecializedA8, .family = kRs, .block_m = 256, .m_step = 16, .min_m = 144, .registers = 168,
     .wgmmas_per_commit = 2, .consumer_registers = 232, .producer_registers = 40},
    {.set = kSpecializedA8, .family = kSs, .block_m = 128, .row_blocks = 1, .registers = 96},
    {.set = kSpecializedA8, .family = kSs, .block_m = 128, .row_blocks = 2, .registers = 168},
    {.set = kSpecializedA8, .family = kSs, .block_m = 128, .row_blocks = 3, .registers = 168,
     .consumer_registers = 232, .producer_registers = 40},
    {.set = kSpecializedA8, .family = kSs, .block_m = 256, .row_blocks = 2, .registers = 168,
     .consumer_registers = 232, .producer_registers = 40},
    {.set = kSpecializedA8, .family = kMma, .block_m = 16, .registers = 168},
    {.set = kSpecializedA8, .family = kMma, .block_m = 32, .registers = 255},
    {.set = kSpecializedA8, .family = kMma, .block_m = 64, .registers = 255},
    {.set = kSpecializedA8, .family = kRs, .block_m = 32, .grouped = true, .m_step = 8, .registers = 80, .wgmmas_per_commit = 2,
     .consumer_registers = 96, .producer_registers = 48},
    {.set = kSpecializedA8, .family = kRs, .block_m = 64, .grouped = true, .m_step = 16, .registers = 96, .wgmmas_per_commit = 2,
     .consumer_registers = 104, .producer_registers = 56},
    {.set = kSpecializedA8, .family = kRs, .block_m = 144, .grouped = true, .m_step = 16, .registers = 128, .wgmmas_per_commit = 2,
     .consumer_registers = 152, .producer_registers = 56},
    {.set = kSpecializedA8, .family = kRs, .block_m = 160, .grouped = true, .m_step = 16, .registers = 168, .wgmmas_per_commit = 2,
     .consumer_registers = 224, .producer_registers = 56},
    {.set = kSpecializedA8, .family = kMma, .block_m = 16, .grouped = true, .m_step = 16, .registers = 168},
    {.set = kSpecializedA8, .family = kMma, .block_m = 64, .grouped = true, .m_step = 32, .registers = 255},

    {.set = kGenericA8, .family = kRs, .block_m = 8, .registers = 80},
    {.set = kGenericA8, .family = kRs, .block_m = 16, .registers = 96},
    {.set = kGenericA8, .family = kRs, .block_m = 32, .registers = 96},
    {.set = kGenericA8, .family = kRs, .block_m = 64, .registers = 128},
    {.set = kGenericA8, .family = kRs, .block_m = 128, .registers = 168,
     .consumer_registers = 232, .producer_registers = 40},
    {.set = kGenericA8, .family = kMma, .block_m = 32, .registers = 255},
    {.set = kGenericA8, .family = kRs, .block_m = 64, .grouped = true, .m_step = 32, .registers = 128,
     .consumer_registers = 152, .producer_registers = 56},
    {.set = kGenericA8, .family = kMma, .block_m = 32, .grouped = true, .m_step = 32, .registers = 255},

    {.set = kFastW8, .family = kRs, .block_m = 64, .registers = 96, .wgmmas_per_commit = 2},
    {.set = kFastW8, .family = kRs, .block_m = 128, .m_step = 16, .min_m = 80, .registers = 128,
     .wgmmas_per_commit = 2},
    {.set = kFastW8, .family = kRs, .block_m = 256, .m_step = 16, .min_m = 144, .registers = 168,
     .wgmmas_per_commit = 2, .consumer_registers = 232, .producer_registers = 40},

    {.set = kFastW4, .family = kRs, .block_m = 256, .m_step = 16, .min_m = 144, .registers = 168,
     .wgmmas_per_commit = 2, .consumer_registers = 232, .producer_registers = 40},

    {.set = kGenericMarlin, .family = kRs, .block_m = 16, .registers = 96, .wgmmas_per_commit = 4},
    {.set = kGenericMarlin, .family = kRs, .block_m = 32, .registers = 96, .wgmmas_per_commit = 4},
    {.set = kGenericMarlin, .family = kRs, .block_m = 64, .registers = 128, .wgmmas_per_commit = 4},
    {.set = kGenericMarlin, .family = kRs, .block_m = 128, .registers = 168, .wgmmas_per_commit = 4},
    {.set = kGenericMarlin, .family = kMma, .block_m = 16, .registers = 128},
    {.set = kGenericMarlin, .family = kMma, .block_m = 64, .registers = 255},
    {.set = kGenericMarlin, .family = kRs, .block_m = 16, .grouped = true, .m_step = 8, .registers = 80, .wgmmas_per_commit = 2,
     .consumer_registers = 96, .producer_registers = 48},
    {.set = kGenericMarlin, .family = kRs, .block_m = 64, .grouped = true, .m_step = 16, .registers = 128, .wgmmas_per_commit = 4,
     .consumer_registers = 152, .producer_registers = 56},
    {.set = kGenericMarlin, .family = kMma, .block_m = 32, .grouped = true, .m_step = 16, .registers = 168},

    {.set = kUnevenMarlin, .family = kMma, .block_m = 16, .registers = 255},
    {.set = kUnevenMarlin, .family = kMma, .block_m = 48, .registers = 255},

    {.set = kSpecializedA16, .family = kGemv, .block_m = 1, .registers = 56},
    {.set = kGenericA16, .family = kGemv, .block_m = 1, .registers = 56},
    {.set = kSpecializedA16, .family = kGemv, .block_m = 1, .grouped = true, .registers = 56},
    {.set = kGenericA16, .family = kGemv, .block_m = 1, .grouped = true, .registers = 56},

    {.set = kSm120, .family = kBlockScaled, .block_m = 16, .registers = 128},
    {.set = kSm120, .family = kBlockScaled, .block_m = 32, .registers = 128},
    {.set = kSm120, .family = kBlockScaled, .block_m = 64, .registers = 168},
    {.set = kSm120, .family = kBlockScaled, .block_m = 128, .registers = 255},
    {.set = kSm120, .family = kBlockScaled, .block_m = 16, .grouped = true, .m_step = 16, .registers = 128},
    {.set = kSm120, .family = kBlockScaled, .block_m = 64, .grouped = true, .m_step = 32, .registers = 168},
    {.set = kSm120, .family = kBlockScaled, .block_m = 128, .grouped = true, .m_step = 32, .registers = 255},
};
// clang-format on

}  // namespace table

using table::kCodecs, table::kTiles;
constexpr int kCodecCount = std::size(kCodecs), kTileCount = std::size(kTiles);

constexpr bool has_legal_width(const TileConfig& tile) {
  if (tile.family == Family::kGemv) return tile.block_m == 1;
  const int unit = tile.uses_mma_kernel() ? 16 : tile.family == Family::kSs ? 64 * kSsConsumers : 8;
  const int step = tile.m_step ? tile.m_step : unit;
  return tile.block_m <= 256 && tile.block_m % step == 0 && tile.min_m % step == 0 && step % unit == 0;
}

// setmaxnreg hangs if the consumers ask for more registers than the producers gave up.
constexpr bool fits_register_file(const TileConfig& tile) {
  const int consumers = tile.family == Family::kSs ? kSsConsumers : 1;
  const int needed = consumers * tile.consumer_registers + tile.producer_registers;
  return tile.registers <= 255 && needed <= (consumers + 1) * tile.registers &&
         (tile.consumer_registers | tile.producer_registers) % 8 == 0;
}

constexpr bool suits_its_family(const TileConfig& tile) {
  const bool has_four_producer_warps = tile.consumer_registers > 0;
  return (tile.row_blocks > 0) == (tile.family == Family::kSs) &&
         (!tile.grouped || has_four_producer_warps == tile.uses_wgmma());
}

static_assert(std::ranges::all_of(kTiles, has_legal_width), "a tile's tokens are no multiple of its MMA's");
static_assert(std::ranges::all_of(kTiles, fits_register_file), "a tile needs more registers than its CTA has");
static_assert(std::ranges::all_of(kTiles, suits_its_family), "a tile lacks a field of its family, or has another's");

constexpr bool is_built(int codec, int tile) {
  const CodecSpec& spec = kCodecs[codec].spec;
  const bool has_integers = spec.kind == CodecKind::kSymmetric || spec.kind == CodecKind::kAffine;
  if (kTiles[tile].family == Family::kSs && spec.kind != CodecKind::kE4m3) return false;
  if (kTiles[tile].family == Family::kGemv && (!has_integers || spec.layout != Layout::kPacked)) return false;
  // An int8 wgmma is a multiple of 16 tokens wide, so it cannot promote this tile in halves.
  if (spec.kind == CodecKind::kInt4AsInt8 && kTiles[tile].block_m == 144) return false;
  // Wider codes keep the experts' other kernels bound by memory.
  if (kTiles[tile].family == Family::kGemv && kTiles[tile].grouped && spec.bits > 4) return false;
  return kCodecs[codec].set == kTiles[tile].set;
}

// On Hopper, wgmma beats every dense mma.sync tile. To save build time, a codec has only the narrowest one there.
// The first codec of each set keeps them all, so that a Hopper GPU can test them with clusters, as Blackwell runs them.
constexpr bool skips_hopper(int codec, int tile) {
  const TileConfig& own = kTiles[tile];
  if (own.family != Family::kMma || own.grouped || own.set == kUnevenMarlin) return false;
  const bool is_narrowest = kTiles[tile - 1].family != Family::kMma;
  return !is_narrowest && std::ranges::find(kCodecs, own.set, &table::CodecRow::set) != kCodecs + codec;
}

constexpr KernelConfig kernel_config(int codec, int tile) {
  KernelConfig config = kernel_config(kCodecs[codec].spec, kTiles[tile]);
  config.skips_hopper = skips_hopper(codec, tile);
  return config;
}

// Every format has an exact codec. Returns -1 for a format that has no fast one, or no block-scaled one.
inline int codec_of(const Format& format, bool fast = false, bool block_scaled = false) {
  for (int codec = 0; codec < kCodecCount; ++codec) {
    const CodecSpec& spec = kCodecs[codec].spec;
    if (spec.fast == fast && spec.block_scaled == block_scaled && spec.reads(format) && spec.has_type(format.dtype))
      return codec;
  }
  HUMMING_REQUIRE(fast || block_scaled, "no kernel reads ", format.describe());
  return -1;
}

// The kernels are compiled in shards, side by side. Those for 8-bit activations have shards of their own, because only
// they need code for Ada. The last shard has the block-scaled kernels, which only SM120 can run. CMakeLists.txt has the
// same counts, and a difference fails the build.
constexpr int kA16Shards = 10, kA8Shards = 5, kSm120Shard = kA16Shards + kA8Shards, kShards = kSm120Shard + 1;

// The codecs are dealt out in turn, which spreads the specialized ones evenly.
constexpr int shard_of(int codec) {
  if (kCodecs[codec].spec.block_scaled) return kSm120Shard;
  const bool is_a8 = kCodecs[codec].spec.is_a8();
  const int earlier = std::count_if(kCodecs, kCodecs + codec, [=](auto& row) { return row.spec.is_a8() == is_a8; });
  return is_a8 ? kA16Shards + earlier % kA8Shards : earlier % kA16Shards;
}

// The address of a kernel of that shard, or null if this build lacks it.
template <int kShard>
const void* find_kernel_in_shard(int codec, int tile, FloatType dtype);

}  // namespace humming
