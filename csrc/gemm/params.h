// The kernels' argument: a problem and its plan, with the host's arithmetic done.
//
// A *row* is an output channel (N), and a *token* is a row of the activations (M).
#pragma once

#include <bit>

#include "common/pipeline.h"
#include "quant/codec.h"
#include "quant/input.h"

namespace humming {

struct WeightParams {
  const char* tiles;
  const float* tables;
  const uint16_t* bias;
  uint32_t expert_table_words;  // from one expert's tables to the next one's
  int n, row_blocks, k_blocks;
  CodecParams codec;
};

struct ActivationParams {
  const char* data;               // Rows are aligned to 16 bytes. What follows a row's end counts as zeros.
  uint32_t stride, scale_stride;  // between rows, in bytes
  int m, row_bytes;
  Norm norm;  // for a kernel that applies it itself

  // The rest applies to 8-bit and 4-bit activations.
  InputScales scales;
  const int32_t* zero_point;
  InputFormat format;
  int groups;        // of scales in a k-block, or 0 if one scale holds for all of K
  int last_group;    // that has a scale
  bool bulk_scales;  // A tile's scales of one group are adjacent and aligned, so that TMA can load them.
  bool by_tma;       // TMA loads an expert's rows, since they lie together.
  bool quantizes;    // `data` has 16 bits, and each CTA quantizes its own share of K.
};

struct OutputParams {
  uint16_t* data;
  int64_t stride;
  // So many adjacent values can be stored at once, and loaded from the residual: 1, 2 or 4.
  // A fused layer has 0 here if one of its strides does not fit 32 bits.
  int alignment;
  bool tma_stores;  // TMA can store the output.

  // A fused layer has one of these two. See GemmProblem.
  bool is_fused;
  Activation activation;
  const uint16_t* residual;
  int64_t residual_stride;
};

// A *consumer* is a warpgroup under wgmma, and a pair of warps under mma.sync. Consumers along N share activations.
// Under sliced-K, several consumers of the same rows take the k-blocks in turn.
struct TileParams {
  int row_blocks;             // of 64 rows each
  int row_blocks_reciprocal;  // 256 / row_blocks, rounded up
  int k_slices;
  int consumer_warps;
  int tokens;        // of every dense tile
  int stage_tokens;  // that a stage of activations has room for
  int multicast;     // CTAs of a cluster that load their activations together
};

// Divides numbers below 2^30 by a multiplication. A GPU's division takes a hundred cycles or more.
struct Divisor {
  int value, shift;
  uint32_t multiplier;

  Divisor(int value = 1)
      : value(value),
        shift(30 + std::bit_width(uint32_t(value - 1))),
        multiplier(ceil_div(uint64_t{1} << shift, value)) {}
  HUMMING_HOST_DEVICE uint32_t divide(uint32_t number) const { return uint64_t{number} * multiplier >> shift; }
};

struct ScheduleParams {
  int n_tiles, m_tiles;
  int raster_group;  // M tiles whose activations stay in L2 together
  int ctas;          // along x. Any further CTAs repeat the work of the last one.
  int splits;        // CTAs along y that share out K
  int split_k_blocks;
  Divisor group_tiles;      // of a rasterization group
  Divisor group_widths[2];  // the M tiles of every group but the last, and of the last
};

constexpr int kStreamKChunks = 8;

// Stream-K cuts the tiles of a last, partial wave along K. Each tile's own CTA multiplies its *head*. The CTAs that
// this wave would leave idle take the *tails* in turn. Cutting all tiles alike keeps the CTAs in step, so that they
// still share their loads in L2. See epilogue/stream_k.cuh.
struct StreamKParams {
  int whole_tiles, cut_tiles;
  int tails;  // of each cut tile
  int head_k_blocks, tail_k_blocks;
  int chunks;       // of a warp's accumulator that are in use, as a multiple of kStreamKChunks
  float* partials;  // [cut tile][CTA of its cluster][warp][part][chunk][lane][4]
  int* arrivals;    // [cut tile][CTA of its cluster][warp], zero at the launch
};

// Split-K moves accumulators in chunks of four floats from each lane of a warp. See epilogue/reduce.cuh.
constexpr int kChunkBytes = 32 * 4 * sizeof(float);

struct SplitKParams {
  float* workspace;                      // [split][m][padded n] on a GPU without clusters, or else null
  int cluster_ctas;                      // that reduce through distributed shared memory (DSMEM), or 1
  int slice_warps;                       // of one k slice, counting a warp for each 16 rows
  int chunks, cta_chunks, slice_chunks;  // of a warp's accumulator: all, those of one CTA, and those of one k slice
  int cta_chunks_reciprocal;             // 2^16 / cta_chunks, rounded up
};

struct SharedMemoryParams {
  PipelineLayout weights, activations;
  PipelineLayout scales;  // It moves with the activations. A stage is [k slice][group][token] floats.
  int prologue_cycles;    // between the first stages of weights
  int pdl_trigger_bytes;  // of a row block's weights that remain to be loaded at the PDL trigger
  int output_at;          // The SS kernel stages its TMA stores here.
  int tiles_at;           // The grouped scheduler describes its tiles here.
};

// The codes, scales or zero points of the GEMV kernel's weights. It is all zeros if the format has no such plane.
struct GemvPlane {
  int tile_at;                // in a packed tile
  int run_bytes, run_stride;  // An MMA tile's part of that is a few runs, such as one for each group.
  int quarter_stride;         // from one MMA tile to the next
  int warp_bytes;             // of all those runs
  int stage_at;
};

constexpr int kGemvPlanes = 3;

// The GEMV kernel deals MMA tiles out to its CTAs, and k-blocks to their warps.
struct GemvParams {
  int cta_tiles, longer_ctas;  // The first CTAs have one more tile.
  int batch_tiles;             // whose partial sums a CTA keeps at once
  int rounds;                  // in which each warp takes a k-block
  int warps_at, warp_bytes;    // of each warp's digits and partial sums in shared memory
  int trigger_stages;          // that remain to be loaded at the PDL trigger
  float gain;                  // undoes the scales' power of two
  GemvPlane planes[kGemvPlanes];
};

struct GemmParams {
  WeightParams weight;
  ActivationParams x;
  OutputParams y;
  TileParams tile;
  ScheduleParams schedule;
  StreamKParams stream_k;
  SplitKParams split_k;
  SharedMemoryParams shared;
  GemvParams gemv;
};

// One plane of Marlin's layout (quant/marlin.h), and its TMA box in a stage. It is all zeros if it is not loaded.
struct MarlinPlane {
  const char* data;
  int block_bytes;    // of 64 rows in a line
  int lines;          // of one weight
  int k_block_lines;  // or 0 if one line serves all of K
  int box_lines;      // of a row block in a stage
  int stage_at;
};

constexpr int kMarlinPlanes = 3;

struct MarlinParams {
  MarlinPlane planes[kMarlinPlanes];  // codes, group scales, zero points
  int box_bytes;                      // of them all
  const uint16_t* row_scales;         // or null
  MarlinTensors tensors;
};

template <class Params>
struct WithMarlin : Params {
  MarlinParams marlin;
};

}  // namespace humming
