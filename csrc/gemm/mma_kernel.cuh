// The kernel for every GPU from Turing on. Decoded weights are the MMA's A operand and tokens its B operand, so eight
// tokens cost one instruction per fragment.
//
// A team is two warps of 32 rows each. All threads both load and multiply, and meet once per stage.
#pragma once

#include "common/mma.cuh"
#include "gemm/copies.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/exchange.cuh"
#include "gemm/promotion.cuh"

namespace humming {

// One team's share in filling the ring, a k step per call. It fetches its own slot, and with the other row groups its
// k group's activations, token after token. Calls past the team's last step do nothing.
template <class Kernel>
class TeamLoader {
  using Tiles = typename Kernel::Scheduler;

 public:
  HUMMING_DEVICE TeamLoader(const GemmParams& p, const Tiles& tiles, Team team)
      : share{team.row_group * kThreads + int(threadIdx.x % kThreads), p.row_groups * kThreads},
        p_(p),
        weights_(p, tiles, team),
        lines_(p, tiles, share, {Kernel::kStepBytes, kLineBytes}),
        scales_(p, tiles, share) {
    weight_step_ = x_step_ = tiles.first_step() + team.k_group;
    end_step_ = tiles.end_step();
  }

  HUMMING_DEVICE void fetch_weights(uint32_t slot) {
    if (weight_step_ >= end_step_) return;
    weights_.copy(slot, weight_step_);
    weight_step_ += p_.k_groups;
  }

  HUMMING_DEVICE void fetch_activations(uint32_t lines, uint32_t scales) {
    if (x_step_ >= end_step_) return;
    lines_.copy(lines, x_step_ * Kernel::kStepBytes);
    if (Kernel::Reader::kPromotes) scales_.copy(scales, x_step_, 1);
    x_step_ += p_.k_groups;
  }

  const Share share;

 private:
  static constexpr int kThreads = kMmaTeamThreads;

  const GemmParams& p_;
  typename Kernel::Source::Copier weights_;
  const typename Kernel::Copier lines_;
  const ScaleCopier<Kernel::kTokens, kThreads> scales_;
  int weight_step_, x_step_, end_step_;
};

// One fragment of 16 tokens, from `token` on.
template <class Kernel>
HUMMING_DEVICE void load_tokens(uint32_t (&b)[4], uint32_t lines, int token, int fragment) {
  const int lane = ptx::lane_index();
  const uint32_t line = lines + (lane / 16 * 8 + lane % 8) * Kernel::kStepBytes + 16 * (lane / 8 % 2 ^ lane % 8);
  ptx::load_matrices(b,
                     (line ^ fragment % 4 * kFragmentBytes) + fragment / 4 * kLineBytes + token * Kernel::kStepBytes);
}

// One k step of one warp, for kWidth tokens. Each load of activations serves both of its row tiles.
template <class Kernel, int kWidth, class Reader, class Sums>
HUMMING_DEVICE void multiply_in_place(Sums& sums, Reader (&readers)[2], uint32_t slot, uint32_t lines) {
#pragma unroll
  for (auto& reader : readers) reader.load(slot);
#pragma unroll
  for (int fragment = 0; fragment < Reader::kFragments; ++fragment) {
    if (Kernel::kTokens >= 64) __syncwarp();  // or the compiler loads so far ahead that it runs out of registers
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) readers[i].decode(fragment, a[i]);
#pragma unroll
    for (int token = 0; token < kWidth; token += 16) {
      uint32_t b[4];
      load_tokens<Kernel>(b, lines, token, fragment);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::mma<Reader::kOperands>(sums[i % 2] + token / 2 + i / 2 * 4, a[i % 2], b + i / 2 * 2);
    }
  }
}

// The same with promotion, 16 tokens at a time.
template <class Kernel, int kWidth, class Reader, class Sums>
HUMMING_DEVICE void multiply_and_promote(const GemmParams& p, Sums& totals, Reader (&readers)[2], uint32_t slot,
                                         uint32_t lines, uint32_t scales) {
#pragma unroll 1
  for (int pass = 0; pass < readers[0].passes(); ++pass) {
#pragma unroll
    for (auto& reader : readers) reader.load(slot, pass);
    uint32_t a[Reader::kFragments][2][4];
#pragma unroll
    for (int fragment = 0; fragment < Reader::kFragments; ++fragment) {
      if (readers[0].covers(fragment))
        readers[0].decode(fragment, a[fragment][0]), readers[1].decode(fragment, a[fragment][1]);
    }
#pragma unroll
    for (int token = 0; token < kWidth; token += 16) {
      uint32_t parts[2][8] = {};
      readers[0].with_operands([&](auto operands) {
#pragma unroll
        for (int fragment = 0; fragment < Reader::kFragments; ++fragment) {
          if (!readers[0].covers(fragment)) continue;
          uint32_t b[4];
          load_tokens<Kernel>(b, lines, token, fragment);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            ptx::mma<operands.value>(parts[i % 2] + i / 2 * 4, a[fragment][i % 2], b + i / 2 * 2);
        }
      });
#pragma unroll
      for (int i = 0; i < 2; ++i) Promotion<8>(p, readers[i], scales, Kernel::kTokens, token).add(totals[i], parts[i]);
    }
  }
}

template <class Kernel>
HUMMING_DEVICE void run_mma_block(const typename Kernel::Params& p) {
  using Reader = typename Kernel::Reader;
  constexpr int kTokens = Kernel::kTokens, kWidthStep = Kernel::kExperts ? Kernel::kWidthStep : kTokens;
  const typename Kernel::Scheduler tiles(p);
  if (!tiles.has_tile()) return ptx::wait_for_previous_kernel();
  const int warp = ptx::warp_index(), first_row_tile = warp % 2 * 2, stages = p.weight_ring.stages;
  const Team team(p, warp / 2, !Kernel::kExperts);
  TeamLoader<Kernel> loader(p, tiles, team);
  const auto place = [](const RingShape& ring, int within) {
    return [&ring, first = ptx::shared_base() + ring.data_at + within](int stage) {
      return first + stage * ring.stage_bytes;
    };
  };
  const auto slot = place(p.weight_ring, team.slot_at(p));
  const auto lines = place(p.x_ring, team.k_group * kTokens * Kernel::kStepBytes);
  const auto scales = place(p.scale_ring, team.k_group * p.x_groups * kTokens * sizeof(float));

  // Fill all stages but one. Weights that we packed do not depend on the previous kernel.
#pragma unroll 1
  for (int stage = 0; stage < stages - 1; ++stage) loader.fetch_weights(slot(stage));
  if constexpr (ptx::kArch >= 90 && !Kernel::kExperts) {
    if (threadIdx.x == 0) SumExchange::init_barrier(), ptx::publish_barriers();
  }
  ptx::wait_for_previous_kernel();
  ptx::start_next_kernel();
  if constexpr (Kernel::kExperts) tiles.copy_factors(loader.share, Reader::kBytes);
#pragma unroll 1
  for (int stage = 0; stage < stages - 1; ++stage)
    loader.fetch_activations(lines(stage), scales(stage)), ptx::commit_copies();

  const int first_row = (tiles.first_block() + team.row_group) * kBlockRows + first_row_tile * kTileRows;
#pragma unroll
  for (int i = 0; i < 2; ++i) Kernel::Source::RowTerms::prefetch(p, tiles, first_row + i * kTileRows);

  const auto reader = [&](int i) {
    return Kernel::Source::template make_reader<typename Kernel::Scheduler>(p, team, first_row_tile + i);
  };
  Reader readers[2] = {reader(0), reader(1)};
  typename Reader::Sum sums[2][kTokens / 2] = {};
  int stage = 0, spent = stages - 1;
  for (int left = tiles.end_step() - tiles.first_step(); left > 0; left -= p.k_groups) {
    ptx::wait_for_copies<kMaxCopyStages - 2>(stages - 2);
    __syncthreads();
    loader.fetch_weights(slot(spent));
    loader.fetch_activations(lines(spent), scales(spent));
    ptx::commit_copies();
    if (team.k_group < left) {
      with_index<kTokens / kWidthStep>((tiles.tokens() - 1) / kWidthStep, [&](auto index) {
        constexpr int kWidth = (index.value + 1) * kWidthStep;
        if constexpr (Reader::kPromotes) {
          multiply_and_promote<Kernel, kWidth>(p, sums, readers, slot(stage), lines(stage), scales(stage));
        } else {
          multiply_in_place<Kernel, kWidth>(sums, readers, slot(stage), lines(stage));
        }
      });
    }
    spent = stage;
    if (++stage == stages) stage = 0;
  }

  typename Kernel::Writer writers[2] = {{p, tiles, first_row}, {p, tiles, first_row + kTileRows}};
  float values[2][kTokens / 2];
#pragma unroll
  for (int i = 0; i < 2; ++i) writers[i].convert(sums[i], values[i]);
  if constexpr (!Kernel::kExperts) {
    if (SumExchange::is_needed(p)) {
      const SumExchange exchange(p, team, blockDim.x);
      exchange.open();
#pragma unroll
      for (int i = 0; i < 2; ++i) exchange.post(first_row_tile + i, values[i]);
      exchange.close();
#pragma unroll
      for (int i = 0; i < 2; ++i) exchange.collect<kTokens / 2>(first_row_tile + i, writers[i]);
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) writers[i].store(values[i]);
}

template <class Kernel>
__global__ void __maxnreg__(Kernel::kRegisters) mma_kernel(const __grid_constant__ typename Kernel::Params p) {
  if constexpr (Kernel::Reader::kExists) run_mma_block<Kernel>(p);
}

}  // namespace humming
