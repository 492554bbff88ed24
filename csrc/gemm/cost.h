// The planner's estimate of a launch's time. It only has to rank launches of the same product.
#pragma once

#include "gemm/plan.h"

namespace humming {

// In microseconds. Loads overlap with arithmetic, and memory with everything.
struct Cost {
  float memory;      // reading the weights from DRAM
  float loads;       // bringing weights and activations from L2 into the busiest SM
  float arithmetic;  // decoding and multiplying there
  float epilogue;    // adding up a split, and storing
  float start;       // launching and filling the rings

  float total_us() const;
};

// In cycles of an SM, fitted to an H200's timings of forced plans: benchmarks/fit.py rewrites these values. Other GPUs
// use the same ones with their own SM count and memory, which ranks their launches but does not predict their times.
struct CostModel {
  float memory_rate = 23.3;  // bytes per cycle and SM
  float weight_rate = 22.4;  // that one SM can take in
  float l2_rate = 450;
  float memory_latency = 1830;
  float l2_latency = 1220;
  float memory_start = 5130;

  // A fragment on one of the SM's four schedulers, beside its decoding: when other warps fill the gaps, and alone.
  float wgmma_shared = 14.4;
  float wgmma_shared_per_token = 0.341;
  float wgmma_alone = 26.7;
  float wgmma_alone_per_token = 0.423;
  float mma_shared = 6.34;
  float mma_shared_per_token = 1.12;
  float mma_alone = 34.5;
  float mma_alone_per_token = 1.53;
  float per_instruction = 0.898;  // of decoding
  float per_byte = 0.00184;       // at the power limit, every byte moved slows the clock
  float crowding = 0.002;         // many small blocks land less evenly
  float evening_out = 0.642;      // how far handing out blocks as others end levels the SMs
  float piling_up = 0.653;        // blocks that an SM takes beyond its share, plus a half
  float piling_up_alone = 0.618;  // if its share is one

  float store_rate = 78.4;  // outputs per cycle
  float per_k_group = 24.6;
  float per_exchanged_sum = 0.232;
  float per_exchange = 81.2;

  float start = 1230;
  float cold_start = 3810;  // if the previous launch leaves no room
  float mma_start = 3240;
  float next_wave = 4330;
  float multicast_start = 642;
  float pair_start = 8.61;
  float cluster_start = 1560;

  // Under 8-bit activations.
  float byte_wgmma_shared = 28.9;
  float promotion_per_token = 0.211;
  float group_promotion_per_token = 0.396;
  float promotion_wait = 30.5;
  float shared_weight_rate = 36.8;
  float byte_x_rate = 262;
  float quantizing_launch = 3340;
  float quantizing_per_token = 880;  // in a block that does it itself
  float quantizing_per_step = 81.2;
  float quantizing_exposed = 1.42;  // how much of that delays the streaming of weights

  // Of experts.
  float gathering_per_token = 0.561;
  float expert_streams = 0.2;  // the slowing of memory by small stages
  float per_expert_tile = 1030;
};

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device,
                   const CostModel& model = {});

}  // namespace humming
