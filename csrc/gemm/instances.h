// The kernels that are built: each codec with each tile of its rank, for fp16 and bf16.
#pragma once

#include <iterator>

#include "quant/codec.h"

namespace humming {

enum class Family : uint8_t { kAny, kMma, kWgmma };

// Popular formats have a codec of their own, with every tile. The general codecs read all the rest, with a few tiles.
enum class Rank : uint8_t { kPopular, kGeneral };

struct CodecEntry {
  CodecSpec spec;
  Rank rank;
};

// A format takes the first that reads it. CMake counts these rows.
constexpr CodecEntry kCodecs[] = {
    {{CodecKind::kSymmetric, 4, 128}, Rank::kPopular}, {{CodecKind::kSymmetric, 4, 32}, Rank::kPopular},
    {{CodecKind::kAffine, 4, 128}, Rank::kPopular},    {{CodecKind::kSymmetric, 3, 128}, Rank::kPopular},
    {{CodecKind::kSymmetric, 2, 64}, Rank::kPopular},  {{CodecKind::kMinifloat, 8, 128}, Rank::kPopular},
    {{CodecKind::kNvfp4, 4, 16}, Rank::kPopular},      {{CodecKind::kMxfp4, 4, 32}, Rank::kPopular},
    {{CodecKind::kAffine, 1, 16}, Rank::kGeneral},     {{CodecKind::kAffine, 2, 16}, Rank::kGeneral},
    {{CodecKind::kAffine, 3, 16}, Rank::kGeneral},     {{CodecKind::kAffine, 4, 16}, Rank::kGeneral},
    {{CodecKind::kAffine, 5, 16}, Rank::kGeneral},     {{CodecKind::kAffine, 6, 16}, Rank::kGeneral},
    {{CodecKind::kAffine, 7, 16}, Rank::kGeneral},     {{CodecKind::kAffine, 8, 16}, Rank::kGeneral},
    {{CodecKind::kMinifloat, 3, 16}, Rank::kGeneral},  {{CodecKind::kMinifloat, 4, 16}, Rank::kGeneral},
    {{CodecKind::kMinifloat, 5, 16}, Rank::kGeneral},  {{CodecKind::kMinifloat, 6, 16}, Rank::kGeneral},
    {{CodecKind::kMinifloat, 7, 16}, Rank::kGeneral},  {{CodecKind::kMinifloat, 8, 16}, Rank::kGeneral},
};

struct TileEntry {
  Family family;
  int tokens;
  int registers;  // a thread's, at launch. They decide how many teams an SM holds.
  int batch;      // wgmmas committed together
  Rank rank;
};

constexpr TileEntry kTiles[] = {
    {Family::kWgmma, 8, 64, 4, Rank::kPopular},    {Family::kWgmma, 16, 96, 4, Rank::kPopular},
    {Family::kWgmma, 32, 96, 4, Rank::kPopular},   {Family::kWgmma, 64, 96, 4, Rank::kPopular},
    {Family::kWgmma, 128, 128, 4, Rank::kPopular}, {Family::kWgmma, 192, 168, 4, Rank::kPopular},
    {Family::kWgmma, 256, 168, 4, Rank::kPopular}, {Family::kMma, 16, 128, 0, Rank::kPopular},
    {Family::kMma, 32, 128, 0, Rank::kPopular},    {Family::kMma, 64, 168, 0, Rank::kPopular},
    {Family::kMma, 128, 255, 0, Rank::kPopular},   {Family::kWgmma, 16, 96, 2, Rank::kGeneral},
    {Family::kWgmma, 64, 128, 2, Rank::kGeneral},  {Family::kWgmma, 128, 168, 4, Rank::kGeneral},
    {Family::kMma, 16, 128, 0, Rank::kGeneral},    {Family::kMma, 64, 255, 0, Rank::kGeneral},
};

constexpr int kCodecCount = std::size(kCodecs), kTileCount = std::size(kTiles);

constexpr bool is_built(int codec, int tile) { return kCodecs[codec].rank == kTiles[tile].rank; }

// Codes of more than 4 bits take more registers, which the tightest tiles can only spare with half the batch.
constexpr int batch_of(int codec, int tile) {
  const TileEntry& entry = kTiles[tile];
  return kCodecs[codec].spec.bits > 4 && entry.tokens == 128 && entry.registers == 128 ? 2 : entry.batch;
}

constexpr int codec_of(const Format& format) {
  int codec = 0;
  while (!kCodecs[codec].spec.reads(format)) ++codec;
  return codec;
}

// What follows from a wgmma tile's width. The narrowest are bound by instruction issue, so their two rings share one
// set of barriers. Wide tiles are persistent, and stage activations by 64 columns, not 128, to keep the ring deep. The
// widest needs more registers than a launch can give, and takes them from a whole producer warpgroup.
constexpr int kLineBytes = 128;
HUMMING_HOST_DEVICE constexpr bool shares_barriers(int tokens) { return tokens <= 32; }
HUMMING_HOST_DEVICE constexpr bool is_wide(int tokens) { return tokens >= 128; }
HUMMING_HOST_DEVICE constexpr int wgmma_stage_chunks(int tokens) { return is_wide(tokens) ? 1 : 2; }
HUMMING_HOST_DEVICE constexpr bool wgmma_moves_registers(int tokens) { return tokens > 192; }

// The address of a kernel. Each codec is instantiated in a translation unit of its own.
template <int kCodec>
const void* codec_kernel(int tile, FloatType dtype);

}  // namespace humming
