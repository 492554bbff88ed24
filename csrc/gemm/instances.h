// The kernels that are built: each codec with each tile of its suite. Those for 16-bit activations exist for both
// types.
#pragma once

#include <iterator>

#include "quant/codec.h"

namespace humming {

constexpr int kMaxTeams = 8, kMmaTeamThreads = 64;
constexpr int kLineBytes = 128;  // activations lie in shared memory in swizzled lines of this length

constexpr int kUprightTeams = 2, kUprightScaleBytes = 16;  // see upright_team.cuh

enum class Family : uint8_t { kAny, kMma, kWgmma, kUpright };
constexpr const char* kFamilyNames[] = {"", "mma.sync", "wgmma", "upright"};

// Popular formats have a codec of their own, with every tile. The general codecs read all the rest, with a few tiles.
enum Suite : uint8_t { kPopular, kGeneral, kPopularBytes, kGeneralBytes, kGeneralMarlin, kUnevenMarlin };

struct CodecEntry {
  CodecSpec spec;
  Suite suite;
};

// A format takes the first that reads it. CMake counts these rows.
constexpr CodecEntry kCodecs[] = {
    {{CodecKind::kSymmetric, 4, 128}, kPopular},
    {{CodecKind::kSymmetric, 4, 32}, kPopular},
    {{CodecKind::kAffine, 4, 128}, kPopular},
    {{CodecKind::kSymmetric, 3, 128}, kPopular},
    {{CodecKind::kSymmetric, 2, 64}, kPopular},
    {{CodecKind::kMinifloat, 8, 128}, kPopular},
    {{CodecKind::kNvfp4, 4, 16}, kPopular},
    {{CodecKind::kMxfp4, 4, 32}, kPopular},
    {{CodecKind::kAffine, 1, 16}, kGeneral},
    {{CodecKind::kAffine, 2, 16}, kGeneral},
    {{CodecKind::kAffine, 3, 16}, kGeneral},
    {{CodecKind::kAffine, 4, 16}, kGeneral},
    {{CodecKind::kAffine, 5, 16}, kGeneral},
    {{CodecKind::kAffine, 6, 16}, kGeneral},
    {{CodecKind::kAffine, 7, 16}, kGeneral},
    {{CodecKind::kAffine, 8, 16}, kGeneral},
    {{CodecKind::kMinifloat, 3, 16}, kGeneral},
    {{CodecKind::kMinifloat, 4, 16}, kGeneral},
    {{CodecKind::kMinifloat, 5, 16}, kGeneral},
    {{CodecKind::kMinifloat, 6, 16}, kGeneral},
    {{CodecKind::kMinifloat, 7, 16}, kGeneral},
    {{CodecKind::kMinifloat, 8, 16}, kGeneral},
    {{CodecKind::kE4m3, 8, 128}, kPopularBytes},
    {{CodecKind::kInt8, 8, 128}, kPopularBytes},
    {{CodecKind::kInt4AsE4m3, 4, 128}, kPopularBytes},
    {{CodecKind::kInt4AsInt8, 4, 128}, kPopularBytes},
    {{CodecKind::kFoldedMxfp4, 4, 128}, kPopularBytes},
    {{CodecKind::kFoldedMxfp4, 4, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 1, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 2, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 3, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 4, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 5, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 6, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 7, 16}, kGeneralBytes},
    {{CodecKind::kAnyBytes, 8, 16}, kGeneralBytes},
    {{CodecKind::kSymmetric, 4, 128, Layout::kMarlin}, kPopular},
    {{CodecKind::kAffine, 4, 128, Layout::kMarlin}, kPopular},
    {{CodecKind::kSymmetric, 4, 128, Layout::kMarlinUneven}, kUnevenMarlin},
    {{CodecKind::kAffine, 4, 32, Layout::kMarlin}, kGeneralMarlin},
    {{CodecKind::kAffine, 8, 32, Layout::kMarlin}, kGeneralMarlin},
    {{CodecKind::kMinifloat, 8, 32, Layout::kMarlin}, kGeneralMarlin},
    {{CodecKind::kNvfp4, 4, 16, Layout::kMarlin}, kGeneralMarlin},
    {{CodecKind::kMxfp4, 4, 32, Layout::kMarlin}, kGeneralMarlin},
    {{CodecKind::kSymmetric, 8, 128, Layout::kMarlinUneven}, kUnevenMarlin},
};

struct TileEntry {
  Suite suite;
  Family family;
  int tokens;
  int registers;    // a thread's, at launch. They decide how many teams an SM holds.
  int batch;        // wgmmas committed together, where sums are not promoted
  int taken, kept;  // or 0: the registers of a team and of the producers, once those have given theirs up
  int width_step;   // or 0: this is an expert tile, which multiplies a multiple of so many tokens
  int row_groups;   // of an upright tile. Others have as many as the plan says.

  constexpr bool wgmma() const { return family != Family::kMma; }
  constexpr bool for_experts() const { return width_step > 0; }
};

constexpr TileEntry kTiles[] = {
    {kPopular, Family::kWgmma, 8, 64, 4},
    {kPopular, Family::kWgmma, 16, 96, 4},
    {kPopular, Family::kWgmma, 32, 96, 4},
    {kPopular, Family::kWgmma, 64, 96, 4},
    {kPopular, Family::kWgmma, 128, 128, 4},
    {kPopular, Family::kWgmma, 192, 168, 4},
    {kPopular, Family::kWgmma, 256, 168, 4, 232, 40},
    {kPopular, Family::kMma, 16, 128},
    {kPopular, Family::kMma, 32, 128},
    {kPopular, Family::kMma, 64, 168},
    {kPopular, Family::kMma, 128, 255},
    {kPopular, Family::kWgmma, 32, 80, 4, 96, 48, 8},
    {kPopular, Family::kWgmma, 160, 128, 4, 152, 56, 16},
    {kPopular, Family::kMma, 16, 128, 0, 0, 0, 16},
    {kPopular, Family::kMma, 64, 168, 0, 0, 0, 32},

    {kGeneral, Family::kWgmma, 16, 96, 2},
    {kGeneral, Family::kWgmma, 64, 128, 2},
    {kGeneral, Family::kWgmma, 128, 168, 4},
    {kGeneral, Family::kMma, 16, 128},
    {kGeneral, Family::kMma, 64, 255},
    {kGeneral, Family::kWgmma, 128, 128, 2, 152, 56, 32},
    {kGeneral, Family::kMma, 32, 168, 0, 0, 0, 32},

    {kPopularBytes, Family::kWgmma, 8, 64, 2},
    {kPopularBytes, Family::kWgmma, 16, 64, 2},
    {kPopularBytes, Family::kWgmma, 32, 80, 2},
    {kPopularBytes, Family::kWgmma, 64, 128, 2},
    {kPopularBytes, Family::kWgmma, 128, 128, 2, 152, 56},
    {kPopularBytes, Family::kWgmma, 128, 168, 2, 232, 40},
    {kPopularBytes, Family::kWgmma, 192, 168, 2, 232, 40},
    {kPopularBytes, Family::kWgmma, 256, 168, 2, 232, 40},
    {kPopularBytes, Family::kUpright, 128, 96, 0, 0, 0, 0, 1},
    {kPopularBytes, Family::kUpright, 128, 168, 0, 0, 0, 0, 2},
    {kPopularBytes, Family::kUpright, 128, 168, 0, 232, 40, 0, 3},
    {kPopularBytes, Family::kUpright, 256, 168, 0, 232, 40, 0, 2},
    {kPopularBytes, Family::kMma, 16, 168},
    {kPopularBytes, Family::kMma, 32, 255},
    {kPopularBytes, Family::kMma, 64, 255},
    {kPopularBytes, Family::kWgmma, 32, 80, 2, 96, 48, 8},
    {kPopularBytes, Family::kWgmma, 128, 128, 2, 152, 56, 16},
    {kPopularBytes, Family::kWgmma, 160, 168, 2, 224, 56, 16},
    {kPopularBytes, Family::kMma, 16, 128, 0, 0, 0, 16},
    {kPopularBytes, Family::kMma, 64, 255, 0, 0, 0, 32},

    {kGeneralBytes, Family::kWgmma, 16, 96},
    {kGeneralBytes, Family::kWgmma, 128, 168, 0, 232, 40},
    {kGeneralBytes, Family::kMma, 32, 255},
    {kGeneralBytes, Family::kWgmma, 64, 128, 0, 152, 56, 32},
    {kGeneralBytes, Family::kMma, 32, 255, 0, 0, 0, 32},

    {kGeneralMarlin, Family::kWgmma, 16, 96, 4},
    {kGeneralMarlin, Family::kWgmma, 32, 96, 4},
    {kGeneralMarlin, Family::kWgmma, 64, 128, 4},
    {kGeneralMarlin, Family::kWgmma, 128, 168, 4},
    {kGeneralMarlin, Family::kMma, 16, 128},
    {kGeneralMarlin, Family::kMma, 64, 255},
    {kGeneralMarlin, Family::kWgmma, 16, 80, 2, 96, 48, 8},
    {kGeneralMarlin, Family::kWgmma, 64, 128, 4, 152, 56, 16},
    {kGeneralMarlin, Family::kMma, 32, 168, 0, 0, 0, 16},

    {kUnevenMarlin, Family::kMma, 16, 255},
    {kUnevenMarlin, Family::kMma, 48, 255},
};

constexpr int kCodecCount = std::size(kCodecs), kTileCount = std::size(kTiles);

constexpr bool is_built(int codec, int tile) {
  if (kTiles[tile].family == Family::kUpright) return kCodecs[codec].spec.kind == CodecKind::kE4m3;
  return kCodecs[codec].suite == kTiles[tile].suite;
}

inline int codec_of(const Format& format) {
  for (int codec = 0; codec < kCodecCount; ++codec) {
    if (kCodecs[codec].spec.reads(format) && kCodecs[codec].spec.has_type(format.dtype)) return codec;
  }
  throw std::invalid_argument("no kernel reads " + format.describe());
}

// What follows from a codec and a tile, for the planner and for the kernel.
struct Variant {
  CodecSpec codec;
  TileEntry tile;

  constexpr Variant(int codec, int tile) : codec(kCodecs[codec].spec), tile(kTiles[tile]) {}

  constexpr bool wgmma() const { return tile.wgmma(); }
  constexpr bool upright() const { return tile.family == Family::kUpright; }
  constexpr int teams_abreast(int row_groups) const { return upright() ? kUprightTeams : row_groups; }
  constexpr bool wide() const { return wgmma() && tile.tokens >= 128; }

  // A block takes tile after tile, and loads the next during the epilogue. Without that, narrow tiles save registers.
  constexpr bool persistent() const { return wide() || (wgmma() && tile.for_experts()); }

  // Unless a step is long, each barrier in it leaves the tensor cores idle. So the two rings then share one set.
  constexpr bool shares_barriers() const { return !upright() && (tile.tokens <= 128 || tile.for_experts()); }
  constexpr bool multicasts() const { return wgmma() && !shares_barriers(); }

  // The lines that a stage of activations has for each token and k group. The widest dense tiles keep their ring
  // deep; gathering is cheaper with two lines to an address.
  constexpr int stage_lines() const { return multicasts() ? 1 : codec.step_bytes() / kLineBytes; }

  // Codes of more than 4 bits take more registers, which the tightest tiles can only spare with half the batch.
  constexpr int batch() const {
    const bool tight = tile.for_experts() || (tile.tokens == 128 && tile.registers == 128);
    return codec.bits > 4 && tight ? 2 : tile.batch;
  }

  // Promoted sums need their registers twice, so the widest tiles promote half of their tokens at a time.
  constexpr int part_tokens() const { return wide() && tile.tokens + 48 > tile.taken ? tile.tokens / 2 : tile.tokens; }

  // The block can quantize its activations itself, which saves a launch.
  constexpr bool can_quantize() const { return codec.gives_bytes() && wgmma() && tile.tokens == 8; }

  // The tiles of Marlin's layout that a warp draws on. With more tokens, stores matter more and loads of weights less.
  constexpr int spread() const { return tile.tokens <= 32 ? 4 : wide() ? 1 : 2; }

  // Only a whole warpgroup can give up its registers.
  constexpr int producer_warps() const { return tile.taken ? 4 : 2; }
};

// The address of a kernel. CMake spreads the codecs over translation units.
template <int kCodec>
const void* codec_kernel(int tile, FloatType dtype);

}  // namespace humming
