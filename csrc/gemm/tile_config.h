// A row of the table of tiles (instances/table.h), and what follows from it in each family of kernels.
// The planner and the kernels' traits both read this, so it needs no CUDA.
#pragma once

#include <algorithm>

#include "common/pipeline.h"
#include "quant/codec.h"
#include "quant/input.h"

namespace humming {

// mma.sync; wgmma with A from registers (RS); wgmma with both operands from shared memory (SS); and the GEMV kernel.
// Bands are no kernel, but the route of planner/bands.h. The last is the mma.sync kernel with SM120's block-scaled MMA.
// The names are those of the public Plan.
enum class Family : uint8_t { kAny, kMma, kRs, kSs, kGemv, kBands, kBlockScaled };
constexpr const char* kFamilyNames[] = {"", "mma.sync", "wgmma", "upright", "gemv", "bands", "block-scaled"};

// A specialized codec reads a common format and has every tile. The generic ones read the rest, with fewer tiles.
// The fast sets are for codecs without promotion, and have only the tiles in which that pays.
enum TileSet : uint8_t {
  kSpecializedA16,
  kGenericA16,
  kSpecializedA8,
  kGenericA8,
  kFastW8,
  kFastW4,
  kGenericMarlin,
  kUnevenMarlin,
  kSm120
};

constexpr int kMaxConsumers = 8;
constexpr int kMmaConsumerThreads = 64;
constexpr int kSsConsumers = 2;
constexpr int kSsScaleBytes = 16;  // The SS kernel loads this much of a packed tile's scales.

constexpr int kLeastGemvGroup = 32;  // the columns of an int8 MMA
constexpr int kMaxGemvWarps = kMaxConsumers * kMmaConsumerThreads / 32;
constexpr int kGemvStartBarrierAt = 16 * kMaxTmaStages;  // in shared memory, after the pipeline's mbarriers
constexpr int kGemvTermsAt = kGemvStartBarrierAt + 16;
constexpr int kGemvSumBytes = 32 * sizeof(float);  // a warp's partial sums for one MMA tile
constexpr int kGemvSumsAt = kDigits * kBlockK;     // in a warp's memory, after its digits

// The GEMV kernel multiplies its sums by this before the scales, which in bfloat16 would otherwise overflow them.
HUMMING_HOST_DEVICE constexpr float gemv_lowering(FloatType dtype) {
  return dtype == FloatType::kBfloat16 ? 0x1p-126f : 1;
}

// If an expert's rows lie together, TMA loads and stores them in boxes of so many tokens.
// Each consumer then has a ring of kOutputBoxes in shared memory.
constexpr int kInputBoxTokens = 16, kOutputBoxTokens = 32, kOutputBoxes = 3;

// The grouped scheduler describes a tile by a header and an entry for each token, of 16 bytes each.
constexpr int kTileStages = 3;
HUMMING_HOST_DEVICE constexpr int tile_stage_bytes(int tokens) { return 16 * (1 + tokens); }

struct TileConfig {
  TileSet set;
  Family family;
  int block_m;            // tokens
  bool grouped;           // The tile is for experts.
  int m_step;             // If it is set, the kernel has a main loop for each multiple of so many tokens,
  int min_m;              // from this many on.
  int row_blocks;         // An SS tile has a fixed number. In other tiles the plan chooses it.
  int registers;          // of a thread at launch. They decide how many consumers an SM holds.
  int wgmmas_per_commit;  // in a main loop without promotion
  int consumer_registers, producer_registers;  // after setmaxnreg, or 0 if the kernel does not use it

  constexpr bool uses_wgmma() const { return family == Family::kRs || family == Family::kSs; }
  constexpr bool uses_mma_kernel() const { return family == Family::kMma || family == Family::kBlockScaled; }
  constexpr bool is_wide() const { return family != Family::kMma && block_m > 64; }
  constexpr int warps_per_consumer() const { return uses_wgmma() ? 4 : kMmaConsumerThreads / 32; }
};

struct KernelConfig : TileConfig {
  CodecSpec codec;
  int fixed_consumers = 0;       // or 0 for one consumer to each row block
  int producer_warps = 0;        // on Hopper
  int swizzle_bytes = 0;         // of a swizzled row
  int stage_swizzles = 0;        // swizzled rows of one token and k slice in a stage
  int partial_m = 0;             // tokens of the partial accumulator, under promotion
  bool persistent = false;       // A CTA takes tile after tile, and loads the next one during the epilogue.
  bool shares_barriers = false;  // Weights and activations use one set of mbarriers.
  bool can_slice_k = false;
  bool can_multicast = false;
  bool can_use_positions = false;  // An expert kernel can load and store by TMA, if an expert's rows lie together.
  bool can_stream_k = false;
  bool can_quantize = false;  // A CTA can quantize its activations itself, which saves a launch.
  bool skips_hopper = false;  // The kernel is left out of Hopper's code.

  // The width of the narrowest main loop that covers so many tokens.
  constexpr int width_for(int tokens) const { return std::max(round_up(tokens, m_step), min_m); }
  constexpr int x_stages_per_k_block() const { return codec.k_block_bytes() / swizzle_bytes / stage_swizzles; }
  constexpr int consumers_in_slice(int tile_row_blocks) const {
    return fixed_consumers ? fixed_consumers : tile_row_blocks;
  }
};

constexpr KernelConfig common_config(const CodecSpec& codec, const TileConfig& tile) {
  KernelConfig config{tile, codec};
  config.swizzle_bytes = std::min(codec.k_block_bytes(), kSwizzleBytes);
  config.stage_swizzles = codec.k_block_bytes() / config.swizzle_bytes;
  config.partial_m = tile.block_m;
  if (!tile.m_step) config.m_step = tile.block_m;
  if (!tile.min_m) config.min_m = config.m_step;
  return config;
}

constexpr KernelConfig mma_config(const CodecSpec& codec, const TileConfig& tile) {
  KernelConfig config = common_config(codec, tile);
  config.can_slice_k = !tile.grouped;
  return config;
}

// What all wgmma kernels have in common.
constexpr KernelConfig wgmma_config(const CodecSpec& codec, const TileConfig& tile) {
  KernelConfig config = common_config(codec, tile);
  config.producer_warps = tile.consumer_registers ? 4 : 2;  // setmaxnreg applies to whole warpgroups.
  // Promotion needs two accumulators, so the widest tiles promote half of their tokens at a time.
  if (tile.is_wide() && tile.block_m + 48 > tile.consumer_registers) config.partial_m /= 2;
  return config;
}

constexpr KernelConfig rs_config(const CodecSpec& codec, const TileConfig& tile) {
  KernelConfig config = wgmma_config(codec, tile);
  // A main loop with promotion is long and exists for each kind of scales, so there are half as many widths.
  if (codec.promotes() && tile.m_step == 16) config.m_step = 32;
  if (codec.kind == CodecKind::kInt4AsInt8 && tile.block_m == 256) config.m_step = 64;  // With more, it spills.
  config.min_m = round_up(config.min_m, config.m_step);
  // Stream-K needs a few registers, which only the widest tiles have, and not if they promote in halves.
  config.can_stream_k = tile.consumer_registers > 200 && (!codec.promotes() || config.partial_m == tile.block_m);
  config.persistent = tile.is_wide();  // Narrow tiles save registers without it.
  config.can_slice_k = !tile.is_wide();
  config.can_quantize = codec.is_a8() && tile.block_m == 8;
  // Unless a k-block takes long, every barrier in it leaves the tensor cores idle.
  config.shares_barriers = tile.block_m <= 128 || (codec.is_a8() && !codec.promotes());
  config.can_multicast = tile.block_m > 128;
  if (config.can_multicast) config.stage_swizzles = 1;  // Small stages keep the widest tiles' pipeline deep.
  // Codes of more than 4 bits take more registers, which the tightest tile can only spare with fewer fragments.
  if (codec.bits > 4 && tile.block_m == 128 && tile.registers == 128) config.wgmmas_per_commit = 2;
  return config;
}

constexpr KernelConfig grouped_rs_config(const CodecSpec& codec, const TileConfig& tile) {
  KernelConfig config = wgmma_config(codec, tile);
  config.persistent = true;
  config.shares_barriers = true;
  config.can_use_positions = tile.is_wide() && codec.layout == Layout::kPacked;
  if (codec.bits > 4) config.wgmmas_per_commit = 2;
  return config;
}

constexpr KernelConfig ss_config(const CodecSpec& codec, const TileConfig& tile) {
  KernelConfig config = wgmma_config(codec, tile);
  config.fixed_consumers = kSsConsumers;
  config.shares_barriers = true;
  config.persistent = true;
  config.can_multicast = true;
  return config;
}

// Its consumers are pairs of warps, and each takes all the CTA's rows.
constexpr KernelConfig gemv_config(const CodecSpec& codec, const TileConfig& tile) {
  KernelConfig config = common_config(codec, tile);
  config.can_slice_k = true;
  config.fixed_consumers = 1;
  config.producer_warps = 1;
  return config;
}

constexpr KernelConfig kernel_config(const CodecSpec& codec, const TileConfig& tile) {
  if (tile.uses_mma_kernel()) return mma_config(codec, tile);
  if (tile.family == Family::kGemv) return gemv_config(codec, tile);
  if (tile.family == Family::kSs) return ss_config(codec, tile);
  return tile.grouped ? grouped_rs_config(codec, tile) : rs_config(codec, tile);
}

}  // namespace humming
