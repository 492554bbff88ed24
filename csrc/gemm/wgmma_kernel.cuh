// Hopper's kernel. It computes the transposed product, because only a wgmma's A operand can come from registers:
// decoded weights are A, and activations are B, straight from shared memory.
//
// A team is a warpgroup. Producer warps keep two rings filled: one with weights, which seldom need to wait for the
// previous kernel, and one with activations. In a persistent block they run on, so the next tile loads during the
// epilogue.
#pragma once

#include <cuda.h>

#include "gemm/copies.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/exchange.cuh"
#include "gemm/upright_epilogue.cuh"
#include "gemm/wgmma_team.cuh"

namespace humming {

constexpr int kGatherThreads = 64;

HUMMING_DEVICE uint32_t scale_stage(const GemmParams& p, int stage) {
  return ptx::shared_base() + p.scale_ring.data_at + stage * p.scale_ring.stage_bytes;
}

// A stage is [line along k][token] lines. Under multicast each block fetches a share of the tokens for all, and a stage
// is empty once the consumers of every block say so.
template <class Kernel>
HUMMING_DEVICE void produce_activations(const GemmParams& p, const CUtensorMap& x_map) {
  constexpr int kStepLines = Kernel::kStepBytes / kLineBytes;
  const bool multicast = Kernel::kMulticasts && p.multicast > 1;
  const int lines = Kernel::kStageLines * p.k_groups;
  ActivationRing<Kernel> ring(p.x_ring);
  ptx::prefetch_tensor_map(&x_map);
  bool waiting = true;
  for (typename Kernel::Scheduler tiles(p); tiles.has_tile(); tiles.advance()) {
    const ScaleCopier<Kernel::kTokens, 32> scales(p, tiles, {ptx::lane_index(), 32});
    const int token = tiles.first_token(), end = kStepLines * tiles.end_step();
    for (int line = kStepLines * tiles.first_step(); line < end; line += lines, ring.advance()) {
      ring.wait_until_empty();
      if (waiting) ptx::wait_for_previous_kernel();  // as late as can be: all that follows it delays the result
      waiting = false;
      if (ptx::elect_one()) {
        ptx::arrive_expecting(ring.full_barrier(), lines * p.box_tokens * kLineBytes);
        if (!multicast) {
          ptx::copy_box(ring.data(), &x_map, token, line, ring.full_barrier());
        } else {
          const int share = blockIdx.y * (p.box_tokens / 2);
          ptx::multicast_box(ring.data() + share * kLineBytes, &x_map, token + share, line, ring.full_barrier(), 0b11);
        }
      }
      if (Kernel::Reader::kPromotes && p.x_groups) {
        scales.copy(scale_stage(p, ring.stage()), line, lines);
        ptx::arrive_after_copies(ring.full_barrier());
      }
    }
  }
  // The block must outlive its partner's last arrivals.
  for (int stage = 0; multicast && stage < p.x_ring.stages; ++stage, ring.advance()) ring.wait_until_empty();
}

// The same for an expert's tokens, whose rows may lie anywhere. Bulk copies cannot gather, so threads do. Their
// arrivals wait until the bytes lie in shared memory, where wgmma then finds them without a proxy fence.
template <class Kernel>
HUMMING_DEVICE void gather_activations(const typename Kernel::Params& p) {
  const Share share{int(threadIdx.x % kGatherThreads), kGatherThreads};
  ActivationRing<Kernel> ring(p.x_ring);
  for (typename Kernel::Scheduler tiles(p); tiles.has_tile(); tiles.advance()) {
    const ScaleCopier<Kernel::kTokens, kGatherThreads> scales(p, tiles, share);
    ptx::wait_for_previous_kernel();
    tiles.copy_factors(share, Kernel::Reader::kBytes);
    with_index<Kernel::kTokens / Kernel::kWidthStep>((tiles.tokens() - 1) / Kernel::kWidthStep, [&](auto index) {
      constexpr int kWidth = (index.value + 1) * Kernel::kWidthStep, kLines = Kernel::kStageLines;
      const GatherCopier<kLines, kWidth> lines(p, tiles, share, {kLineBytes, p.box_tokens * kLineBytes});
#pragma unroll 1
      for (int at = 0; at < p.k_steps * Kernel::kStepBytes; at += kLines * kLineBytes, ring.advance()) {
        ring.wait_until_empty();
        lines.template copy<true>(ring.data(), at);
        if (Kernel::Reader::kPromotes) scales.copy(scale_stage(p, ring.stage()), at / kStepK, 1);
        ptx::arrive_after_copies(ring.full_barrier());
      }
    });
  }
}

template <class Kernel>
HUMMING_DEVICE void consume(const typename Kernel::Params& p, uint32_t warp) {
  using Reader = typename Kernel::Reader;
  const Team team(p, warp / 4, !Kernel::kPersistent);
  WgmmaTeam<Kernel> multiplier(p, team, warp);

  if (Kernel::kExperts) ptx::wait_for_previous_kernel(), ptx::start_next_kernel();
  for (typename Kernel::Scheduler tiles(p); tiles.has_tile(); tiles.advance()) {
    const int first_row = (tiles.first_block() + team.row_group) * kBlockRows + warp % 4 * kTileRows;
    const int steps = tiles.end_step() - tiles.first_step();
    typename Reader::Sum sums[Kernel::kTokens / 2] = {};
    float values[Kernel::kTokens / 2];
    if constexpr (Kernel::kExperts) {  // their tiles are short, so the epilogue must not wait for loads
      typename Kernel::Writer writer(p, tiles, first_row);
      multiplier.multiply(sums, steps, tiles.tokens());
      writer.convert(sums, values);
      writer.store(values);
    } else {
      Kernel::Source::RowTerms::prefetch(p, tiles, first_row);
      if constexpr (Kernel::kCanQuantize) {
        if (p.quantizes) BlockQuantizer<Kernel::kTokens>::run(p, tiles.first_step(), tiles.end_step());
      }
      multiplier.multiply(sums, steps, tiles.tokens());
      ptx::wait_for_previous_kernel();
      const typename Kernel::Writer writer(p, tiles, first_row);
      multiplier.drain(sums);
      writer.convert(sums, values);
      if (SumExchange::is_needed(p)) {  // then this is the block's only tile
        const SumExchange exchange(p, team, 128 * p.row_groups * p.k_groups);
        exchange.open();
        exchange.post(warp % 4, values);
        exchange.close();
        return exchange.collect<Kernel::kTokens / 2>(warp % 4, writer);
      }
      writer.store(values);
    }
  }
}

template <class Kernel>
HUMMING_DEVICE void consume_upright(const GemmParams& p, uint32_t warp, const CUtensorMap& y_map) {
  using Writer = UprightWriter<Kernel>;
  UprightTeam<Kernel> multiplier(p, warp);
  if (p.boxed_stores && p.split == 1 && threadIdx.x == 0) ptx::prefetch_tensor_map(&y_map);
  ptx::wait_for_previous_kernel();
  for (typename Kernel::Scheduler tiles(p); tiles.has_tile(); tiles.advance()) {
    const Writer writer(p, tiles, warp);
    float totals[multiplier.kParts][multiplier.kSums] = {}, quads[4 * Writer::kQuads];
    multiplier.multiply(totals, tiles.end_step() - tiles.first_step());
    writer.convert(totals, quads);
    if (SumExchange::is_needed(p)) {
      const SumExchange exchange(p, Team(p, warp / 4, false), 128 * kUprightTeams);
      exchange.open();
      exchange.post(warp % 4, quads);
      exchange.close();
      return exchange.collect<4 * Writer::kQuads>(warp % 4, writer);
    }
    if (p.boxed_stores) {
      writer.send(quads, y_map);
    } else {
      writer.store(quads);
    }
  }
  Writer::wait_until_sent();
}

template <class Kernel>
HUMMING_DEVICE void init_barriers(const typename Kernel::Params& p, int warp, int consumers) {
  int x_arrivals = Kernel::kExperts ? kGatherThreads : Kernel::Reader::kPromotes && p.x_groups ? 1 + 32 : 1;
  if (Kernel::kCanQuantize && p.quantizes) x_arrivals = 0;
  if (warp == 0)
    WeightRing(p.weight_ring).init_barriers(1 + (Kernel::kSharesBarriers ? x_arrivals : 0), 32 * consumers);
  if (warp == 1 && !Kernel::kSharesBarriers) {
    ActivationRing<Kernel>(p.x_ring).init_barriers(x_arrivals, (32 + p.multicast - 1) * consumers);
  }
  if constexpr (Kernel::kExperts) {
    if (warp == 2) Kernel::Scheduler::init_barriers(32 * consumers + 1 + kGatherThreads);
  } else {
    if (threadIdx.x == 64) SumExchange::init_barrier();
    if (Kernel::kCanQuantize && warp == 3) BlockQuantizer<Kernel::kTokens>::init();
  }
  ptx::publish_barriers();
  __syncthreads();
  if (Kernel::kMulticasts && p.multicast > 1) ptx::sync_cluster();
}

template <class Kernel>
__global__ void __maxnreg__(Kernel::kRegisters)
    wgmma_kernel(const __grid_constant__ typename Kernel::Params p,
                 const __grid_constant__ TensorMaps<CUtensorMap, Kernel::Source::kMaps> tensors) {
  if constexpr (ptx::kArch == 90) {
    const int warp = ptx::warp_index(), consumers = 4 * p.teams_abreast * p.k_groups;
    init_barriers<Kernel>(p, warp, consumers);
    if (warp < consumers) {
      if constexpr (Kernel::kTaken > 0) ptx::take_registers<Kernel::kTaken>();
      if constexpr (Kernel::kRowGroups > 0) {
        return consume_upright<Kernel>(p, warp, tensors.maps[1]);
      } else {
        return consume<Kernel>(p, warp);
      }
    }
    if constexpr (Kernel::kTaken > 0) ptx::give_up_registers<Kernel::kKept>();
    if (warp == consumers) {
      if (!ptx::elect_one()) return;
      Kernel::Source::template produce<typename Kernel::Scheduler>(p, tensors.maps + 1);
      ptx::wait_for_previous_kernel(), ptx::start_next_kernel();  // unless the source has let it in sooner
    } else if constexpr (!Kernel::kExperts) {
      if (warp == consumers + 1 && !(Kernel::kCanQuantize && p.quantizes))
        produce_activations<Kernel>(p, tensors.maps[0]);
    } else if (warp == consumers + 1) {
      Kernel::Scheduler::describe_tiles(p);
    } else {
      gather_activations<Kernel>(p);
    }
  }
}

}  // namespace humming
