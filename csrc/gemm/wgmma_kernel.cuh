// Hopper's kernel. It computes the transposed product, because only a wgmma's A operand can come from registers:
// decoded weights are A, and activations are B, straight from shared memory.
//
// A team is a warpgroup. Two more warps keep a ring each filled: one with weights, which need not wait for the previous
// kernel, and one with activations. Both rings run on from tile to tile, so the next tile loads during the epilogue.
#pragma once

#include <cuda.h>

#include "common/ring.cuh"
#include "common/wgmma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/instances.h"
#include "quant/reader.cuh"

namespace humming {

// The block's next tile, or -1. Narrow tiles get a block each, which saves registers.
template <int kTokens>
HUMMING_DEVICE int next_tile(const GemmParams& p, int index) {
  return is_wide(kTokens) && index + p.workers < DenseScheduler(p).tiles() ? index + p.workers : -1;
}

template <int kTokens>
HUMMING_DEVICE void produce_weights(const GemmParams& p) {
  const DenseScheduler scheduler(p);
  const uint64_t policy = ptx::cache_policy(p.token_tiles == 1);
  const int group_bytes = p.k_groups * p.codec.slot_bytes;
  WeightRing ring(p.weight_ring);
  for (int index = blockIdx.x; index >= 0; index = next_tile<kTokens>(p, index)) {
    const Tile tile = scheduler.tile(index, kTokens);
    for (int step = scheduler.first_step(); step < scheduler.end_step(); step += p.k_groups, ring.advance()) {
      if (p.prefetch_steps && step == scheduler.first_step() + p.weight_ring.stages * p.k_groups) {
#pragma unroll 1
        for (int group = 0; group < p.row_groups; ++group) {
          ptx::prefetch_bulk(scheduler.slot(tile.first_block + group, step),
                             min(p.prefetch_steps, scheduler.end_step() - step) * p.codec.slot_bytes, policy);
        }
      }
      const int bytes = min(p.k_groups, scheduler.end_step() - step) * p.codec.slot_bytes;
      ring.wait_until_empty();
      ptx::arrive_expecting(ring.full_barrier(), p.row_groups * bytes);
#pragma unroll 1
      for (int group = 0; group < p.row_groups; ++group) {
        const char* from = scheduler.slot(tile.first_block + group, step);
        ptx::copy_bulk(ring.data() + group * group_bytes, from, bytes, ring.full_barrier(), policy);
      }
    }
  }
}

// A stage is [chunk of 64 columns][token] lines of 128 bytes. Under multicast each block fetches a share of the tokens
// for all, and a stage is empty once the consumers of every block say so.
template <int kTokens>
HUMMING_DEVICE void produce_activations(const GemmParams& p, const CUtensorMap& x_map) {
  const DenseScheduler scheduler(p);
  const int chunks = wgmma_stage_chunks(kTokens) * p.k_groups;
  ActivationRing ring(p.x_ring);
  ptx::prefetch_tensor_map(&x_map);
  bool waiting = true;
  for (int index = blockIdx.x; index >= 0; index = next_tile<kTokens>(p, index)) {
    const Tile tile = scheduler.tile(index, kTokens);
    const int token = tile.first_token;
    for (int chunk = 2 * scheduler.first_step(); chunk < 2 * scheduler.end_step(); chunk += chunks, ring.advance()) {
      ring.wait_until_empty();
      ptx::arrive_expecting(ring.full_barrier(), chunks * p.box_tokens * kLineBytes);
      if (waiting) ptx::wait_for_previous_kernel();  // as late as can be: all that follows it delays the result
      if (!is_wide(kTokens) || p.multicast == 1) {
        ptx::copy_box(ring.data(), &x_map, token, chunk, ring.full_barrier());
      } else {
        const int share = blockIdx.y * (kTokens / 2);
        ptx::multicast_box(ring.data() + share * kLineBytes, &x_map, token + share, chunk, ring.full_barrier(), 0b11);
      }
      waiting = false;
    }
  }
  // The block must outlive its partner's last arrivals.
  if (is_wide(kTokens) && p.multicast > 1) {
    for (int stage = 0; stage < p.x_ring.stages; ++stage, ring.advance()) ring.wait_until_empty();
  }
}

template <class Reader, int kTokens, int kBatch>
HUMMING_DEVICE void consume(const GemmParams& p, uint32_t warp) {
  using Writer = RowWriter<Reader::kDtype>;
  constexpr int kChunkFragments = kHalfK / 16, kStageFragments = wgmma_stage_chunks(kTokens) * kChunkFragments;
  const DenseScheduler scheduler(p);
  const Team team(p, warp / 4);
  const int lane = ptx::lane_index();
  const int slot_at = team.slot_at(p);
  const int chunk_bytes = p.box_tokens * kLineBytes;
  WeightRing weights(p.weight_ring);
  ActivationRing activations(p.x_ring);
  Reader reader(p.codec, warp % 4);

  const auto release_activations = [&](uint32_t barrier) {
    if (is_wide(kTokens) && p.multicast > 1) {
      if (lane < 2) ptx::arrive_remote(ptx::in_block(barrier, lane));
    } else if (lane == 0) {
      ptx::arrive(barrier);
    }
  };

  if (p.start_next == 2 && warp == 0) ptx::wait_for_previous_kernel(), ptx::start_next_kernel();
  if (kTokens >= 128 && p.stagger && team.row_group == 1) {
    activations.wait_until_full();
    __nanosleep(p.stagger);
  }
  for (int index = blockIdx.x; index >= 0; index = next_tile<kTokens>(p, index)) {
    const Tile tile = scheduler.tile(index, kTokens);
    const int first_row = (tile.first_block + team.row_group) * kBlockRows + warp % 4 * kTileRows;
    Writer::prefetch(p, first_row);

    // One batch of fragments is decoded while the tensor cores work on the one before.
    float sums[kTokens / 2] = {};
    ptx::pin(sums);
    ptx::wgmma_fence();
    uint32_t a[2][kBatch][4];
    uint32_t draining = 0;  // the empty barrier of the stage that the batch in flight finishes
    for (int step = scheduler.first_step() + team.k_group; step < scheduler.end_step(); step += p.k_groups) {
      weights.wait_until_full();
      reader.load(weights.data() + slot_at);
#pragma unroll
      for (int first = 0; first < kStepFragments; first += kBatch) {
        auto& batch = a[first / kBatch % 2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) reader.decode(first + i, batch[i]);
        if (first % kStageFragments == 0) activations.wait_until_full();
        const int chunk = 2 * team.k_group + first % kStageFragments / kChunkFragments;
        const uint64_t b = ptx::swizzled_tile(activations.data() + chunk * chunk_bytes);
        ptx::pin(batch);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          ptx::wgmma<Reader::kDtype>(sums, batch[i], b + 2 * ((first + i) % kChunkFragments));
        }
        ptx::wgmma_commit();
        if (first + kBatch == kStepFragments && lane == 0) ptx::arrive(weights.empty_barrier());
        ptx::wgmma_wait<1>();
        if (first % kStageFragments == 0 && (first > 0 || draining)) release_activations(draining);
        if ((first + kBatch) % kStageFragments == 0) draining = activations.empty_barrier(), activations.advance();
      }
      weights.advance();
    }
    ptx::wait_for_previous_kernel();
    const Writer writer(p, first_row);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);

    if (SumExchange::is_needed(p)) {  // then this is the block's only tile
      const SumExchange exchange(p, team, tile, kTokens, 128 * p.row_groups * p.k_groups);
      exchange.open();
      exchange.post(warp % 4, sums);
      exchange.close();
      return exchange.collect(warp % 4, writer);
    }
    if (is_wide(kTokens)) release_activations(draining);
    writer.store(p, tile.first_token, sums);
  }
}

template <class Reader, int kTokens, int kRegisters, int kBatch>
__global__ void __maxnreg__(kRegisters)
    wgmma_kernel(const __grid_constant__ GemmParams p, const __grid_constant__ CUtensorMap x_map) {
  if constexpr (ptx::kArch == 90) {
    const int warp = ptx::warp_index(), consumers = 4 * p.row_groups * p.k_groups;
    if (p.start_next == 1) ptx::start_next_kernel();
    if (warp == 0) WeightRing(p.weight_ring).init_barriers(consumers);
    if (warp == 1) ActivationRing(p.x_ring).init_barriers(consumers * p.multicast);
    if (threadIdx.x == 64) SumExchange::init_barrier();
    ptx::publish_barriers();
    __syncthreads();
    if (is_wide(kTokens) && p.multicast > 1) ptx::sync_cluster();

    if (warp < consumers) {
      if constexpr (wgmma_moves_registers(kTokens)) ptx::take_registers<232>();
      consume<Reader, kTokens, kBatch>(p, warp);
    } else {
      if constexpr (wgmma_moves_registers(kTokens)) ptx::give_up_registers<40>();
      if (warp == consumers && ptx::elect_one()) produce_weights<kTokens>(p);
      if (warp == consumers + 1 && ptx::elect_one()) produce_activations<kTokens>(p, x_map);
    }
  }
}

}  // namespace humming
