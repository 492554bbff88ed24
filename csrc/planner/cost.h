// The planner's estimate of a launch's time. It only has to rank launches of the same product.
#pragma once

#include "planner/plan.h"

namespace humming {

// In microseconds. Loads overlap with arithmetic, and memory with everything.
struct Cost {
  float memory;      // reading the weights from DRAM
  float loads;       // bringing weights and activations from L2 into the busiest SM
  float arithmetic;  // decoding and multiplying there
  float epilogue;    // the split-K reduction, and storing
  float start;       // launching and filling the pipelines

  float total_us() const;
};

// In cycles of an SM, fitted to an H200's timings of forced plans: benchmarks/planner/fit.py rewrites these values.
// Other GPUs use the same ones with their own SM count and memory, which ranks their launches but does not predict
// their times.
struct CostModel {
  float memory_rate = 21.8;  // bytes per cycle and SM
  float weight_rate = 47.9;  // that one SM can take in
  float intake_rate = 257;   // of weights and activations together
  float shared_rate = 135;   // at which shared memory is written and read
  float memory_latency = 1340;
  float l2_latency = 308;
  float memory_start = 3280;

  // A fragment on one of the SM's four schedulers, beside its decoding: when other warps fill the gaps, and alone.
  float wgmma_shared = 16.8;
  float wgmma_shared_per_token = 0.224;
  float wgmma_alone = 25.3;
  float wgmma_alone_per_token = 0.232;
  float drain_wait = 16.9;  // in a main loop that is narrower than its tile
  float mma_shared = 5.85;
  float mma_shared_per_token = 1.1;
  float mma_alone = 32.2;
  float mma_alone_per_token = 1.51;
  float per_instruction = 0.444;    // of decoding
  float per_byte = 0.00161;         // at the power limit, every byte moved slows the clock
  float idle_boost = 0.192;         // and idle SMs raise it
  float piling_up = 0.992;          // CTAs that an SM takes beyond its share, plus a half
  float piling_up_alone = 0.712;    // if its share is one
  float cluster_piling_up = 0.321;  // added for clusters of more than two

  float store_rate = 11.6;         // outputs per cycle
  float epilogue_exposed = 0.669;  // where another CTA on the SM goes on meanwhile
  float reduction = 0.375;         // for each output that split-K sends to another CTA

  float stream_k_start = 1850;
  float stream_k_reduction = 0.119;  // for each output of a part

  float start = 1040;
  float start_per_warp = 610;
  float start_per_token = 2.94;
  float start_per_stage = 111;
  float rereading_start = 344;  // if several tiles read the same weights
  float cold_start = 2140;      // if the previous launch leaves no room
  float thirds_start = 164;     // Thirds of an SM fit badly between the halves and quarters of other launches.
  float crowding = 500;
  float crowding_unevenly = 500;  // for each CTA that the average SM has less than the busiest
  float mma_start = 4380;
  float next_wave = 4810;
  float multicast_start = 2740;
  float cluster_start = 152;  // for each CTA, if more than two

  // Under 8-bit activations.
  float a8_wgmma_shared = 20.7;
  float promotion_per_token = 0.418;
  float group_promotion_per_token = 0.693;
  float promotion_wait = 21.5;
  float generic_promotion = 0.612;  // its cost under a generic codec, relative to that
  float lookup = 59.2;              // of scaled weights, under fast accumulation
  float lookup_wait = 29.9;
  float ss_per_token = 0.665;
  float ss_narrow = 0.0541;  // added for a tile of 64 rows
  float ss_alone = 95.1;
  float ss_reduction = 0.655;
  float a8_piling_up = 0.946;    // behind a quantizer, which lets CTAs in early
  float sharing_per_warp = 815;  // beyond the first, on an SM that also holds the quantizer
  float quantizing_launch = 3140;
  float quantizing_per_token = 1600;  // in a CTA that does it itself
  float quantizing_per_k_block = 26.5;
  float quantizing_crowding = 0.3;   // for each other CTA that does the same on that SM
  float quantizing_exposed = 0.572;  // how much of that delays the streaming of weights

  // Of the GEMV kernel.
  float gemv_stage = 49.1;
  float gemv_per_bit = 2.68;
  float gemv_second_pass = 1.36;
  float gemv_digits = 149;
  float gemv_alone = 3.66;  // how much longer a warp takes than its instructions, from their latencies
  float gemv_latency = 845;
  float gemv_batch = 284;
  float gemv_start = 2210;
  float gemv_piling_up = 0.563;
  float gemv_memory_rate = 16.1;
  float gemv_gaps = 2.05;
  float gemv_batch_gap = 2340;
  float gemv_memory_start = 305;
  float gemv_cold_start = 1630;

  // Of experts.
  float gathering_per_token = 0.513;
  float gathering_with_scales = 0.81;
  float expert_streams = 0.441;  // the slowing of memory by small stages
  float expert_gaps = 0.105;     // and by the pauses of a CTA that is alone
  float expert_wait = 23.4;
  float expert_piling_up = 0.836;       // tiles that an SM takes beyond its share, for each spare place
  float expert_piling_up_alone = 1.04;  // in a single wave
  float expert_start_per_cta = 870;
  float expert_wide_start = 11200;  // such a CTA shares its SM with no other launch
  float expert_promotion_wait = 1.76;
  float expert_tile = 87.3;       // between one tile and the next
  float expert_rereading = 0.49;  // the share of an expert's further tiles whose weights have left L2
  float expert_gemv_lookup = 2690;
  float expert_gemv_per_cta = 76;
  float expert_gemv_cold_start = 530;
  float expert_gemv_piling_up = 0.134;
  float expert_gemv_stage = 59.2;  // added to gemv_stage
};

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device,
                   const CostModel& model = {});

}  // namespace humming
