// The planner's second half. Given a launch's tile and grid, it decides where the pipelines lie in shared memory, how
// many stages they have, and when they fill.
#pragma once

#include "planner/plan.h"

namespace humming {

constexpr int kBoxAlignment = 128;  // of a TMA box in shared memory

// Each warp lives in one of an SM's four schedulers, and has its registers there.
constexpr int kSchedulerRegisters = 16384;
constexpr int scheduler_registers(int warps, int each) { return ceil_div(warps, 4) * 32 * round_up(each, 8); }

// An equal share of an SM's shared memory, if some is left for the CTAs of a quantizer or a norm, or if none is.
constexpr int shared_bytes_of_cta(const DeviceProfile& device, int ctas, bool leaves_room) {
  constexpr int kRoom = 4096;
  return (device.shared_bytes - (leaves_room ? kRoom : 0)) / ctas / 128 * 128 - device.reserved_shared_bytes;
}

// Such a launch overlaps with the one before and with its own quantizer, whose CTAs lie between them.
bool shares_sms_with_quantizer(const Launch& launch, const GemmShape& shape);

// Completes the launch, or returns false if the pipelines do not fit.
bool plan_pipelines(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request);

}  // namespace humming
