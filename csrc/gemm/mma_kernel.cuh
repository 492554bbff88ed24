// The kernel for every GPU from Turing on. Decoded weights are the MMA's A operand and tokens its B operand, so eight
// tokens cost one instruction per 256 weights.
//
// A team is two warps of 32 rows each. All threads both load and multiply, and meet once per stage.
#pragma once

#include "common/mma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/instances.h"
#include "quant/reader.cuh"

namespace humming {

constexpr int kTokenBytes = 2 * kStepK;

// One team's share in filling the ring, a k step per call. It fetches its own slot, and with the other row groups its
// k group's activations: a line of 16 pieces per token, with piece i at i ^ (token % 8) so that ldmatrix meets no
// conflict. Calls past the team's last step do nothing.
template <int kCodeBytes, int kTokens>
class TeamLoader {
 public:
  HUMMING_DEVICE TeamLoader(const GemmParams& p, Team team, Tile tile) : p_(p) {
    const DenseScheduler scheduler(p);
    const int thread = threadIdx.x % kThreads, token = 8 * team.row_group + thread / 8, piece = thread % 8;
    weight_step_ = x_step_ = scheduler.first_step() + team.k_group;
    end_step_ = scheduler.end_step();
    slot_ = scheduler.slot(tile.first_block + team.row_group, weight_step_) + 16 * thread;
    x_ = p.x + (tile.first_token + token) * p.x_stride + x_step_ * kStepK + 8 * piece;
    tokens_left_ = min(kTokens, p.m - tile.first_token) - token;
    line_at_ = token * kTokenBytes + 16 * (piece ^ thread / 8);
  }

  HUMMING_DEVICE void fetch_weights(uint32_t slot) {
    if (weight_step_ >= end_step_) return;
    constexpr int kMostTableBytes = 2048;
    const int mine = threadIdx.x % kThreads * 16;
#pragma unroll
    for (int at = 0; at < kCodeBytes + kMostTableBytes; at += 16 * kThreads) {
      if (at < kCodeBytes || at + mine < p_.codec.slot_bytes) ptx::copy_16_bytes(slot + mine + at, slot_ + at);
    }
    weight_step_ += p_.k_groups;
    slot_ += p_.k_groups * p_.codec.slot_bytes;
  }

  // Lines past the last token keep what they held. Their sums are never stored.
  HUMMING_DEVICE void fetch_activations(uint32_t lines) {
    if (x_step_ >= end_step_) return;
    const bool half_step = x_step_ * kStepK + kHalfK == p_.x_columns;
    const int pass = 8 * p_.row_groups;
    const uint16_t* from = x_;
    uint32_t to = lines + line_at_;
#pragma unroll 1
    for (int left = tokens_left_; left > 0; left -= pass, from += pass * p_.x_stride, to += pass * kTokenBytes) {
      ptx::copy_16_bytes(to, from);
      ptx::copy_16_bytes(to + 2 * kHalfK, half_step ? from : from + kHalfK, half_step);
    }
    x_step_ += p_.k_groups;
    x_ += p_.k_groups * kStepK;
  }

 private:
  static constexpr int kThreads = 64;

  const GemmParams& p_;
  const char* slot_;
  const uint16_t* x_;
  int weight_step_, x_step_, end_step_, tokens_left_, line_at_;
};

// One k step of one warp. Each load of activations serves both of its row tiles.
template <class Reader, int kSums>
HUMMING_DEVICE void multiply_step(float (&sums)[2][kSums], Reader (&readers)[2], uint32_t slot, uint32_t lines) {
  const int lane = ptx::lane_index();
  const uint32_t line = lines + (lane / 16 * 8 + lane % 8) * kTokenBytes + 16 * (lane / 8 % 2 ^ lane % 8);
#pragma unroll
  for (auto& reader : readers) reader.load(slot);
#pragma unroll
  for (int fragment = 0; fragment < kStepFragments; ++fragment) {
    if (kSums >= 32) __syncwarp();  // keeps the compiler from loading so far ahead that it runs out of registers
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) readers[i].decode(fragment, a[i]);
#pragma unroll
    for (int octet = 0; octet < kSums / 4; octet += 2) {
      uint32_t b[4];
      ptx::load_matrices(b, (line ^ fragment % 4 * 32) + fragment / 4 * 2 * kHalfK + octet * 8 * kTokenBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma<Reader::kDtype>(sums[i % 2] + 4 * (octet + i / 2), a[i % 2], b + i / 2 * 2);
      }
    }
  }
}

template <class Reader, int kTokens, int kRegisters>
__global__ void __maxnreg__(kRegisters) mma_kernel(const __grid_constant__ GemmParams p) {
  if constexpr (ptx::kHasType<Reader::kDtype>) {
    const DenseScheduler scheduler(p);
    const int warp = ptx::warp_index(), first_row_tile = warp % 2 * 2, stages = p.weight_ring.stages;
    const Team team(p, warp / 2);
    const Tile tile = scheduler.tile(blockIdx.x, kTokens);
    TeamLoader<Reader::kCodeBytes, kTokens> loader(p, team, tile);
    const uint32_t first_slot = ptx::shared_base() + p.weight_ring.data_at + team.slot_at(p);
    const uint32_t first_lines = ptx::shared_base() + p.x_ring.data_at + team.k_group * kTokens * kTokenBytes;
    const auto slot = [&](int stage) { return first_slot + stage * p.weight_ring.stage_bytes; };
    const auto lines = [&](int stage) { return first_lines + stage * p.x_ring.stage_bytes; };

    // Fill all stages but one. The weights do not depend on the previous kernel.
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) loader.fetch_weights(slot(stage));
    if constexpr (ptx::kArch >= 90) {
      if (threadIdx.x == 0) SumExchange::init_barrier(), ptx::publish_barriers();
    }
    ptx::wait_for_previous_kernel();
    ptx::start_next_kernel();
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) loader.fetch_activations(lines(stage)), ptx::commit_copies();

    using Writer = RowWriter<Reader::kDtype>;
    const int first_row = (tile.first_block + team.row_group) * kBlockRows + first_row_tile * kTileRows;
#pragma unroll
    for (int i = 0; i < 2; ++i) Writer::prefetch(p, first_row + i * kTileRows);

    Reader readers[2] = {{p.codec, first_row_tile}, {p.codec, first_row_tile + 1}};
    float sums[2][kTokens / 2] = {};
    int stage = 0, spent = stages - 1;
    for (int left = scheduler.end_step() - scheduler.first_step(); left > 0; left -= p.k_groups) {
      ptx::wait_for_copies<kMaxCopyStages - 2>(stages - 2);
      __syncthreads();
      loader.fetch_weights(slot(spent));
      loader.fetch_activations(lines(spent));
      ptx::commit_copies();
      if (team.k_group < left) multiply_step(sums, readers, slot(stage), lines(stage));
      spent = stage;
      if (++stage == stages) stage = 0;
    }

    const Writer writers[2] = {{p, first_row}, {p, first_row + kTileRows}};
    if (SumExchange::is_needed(p)) {
      const SumExchange exchange(p, team, tile, kTokens, blockDim.x);
      exchange.open();
#pragma unroll
      for (int i = 0; i < 2; ++i) exchange.post(first_row_tile + i, sums[i]);
      exchange.close();
#pragma unroll
      for (int i = 0; i < 2; ++i) exchange.collect(first_row_tile + i, writers[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) writers[i].store(p, tile.first_token, sums[i]);
    }
  }
}

}  // namespace humming
