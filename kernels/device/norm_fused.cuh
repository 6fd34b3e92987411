// The entry points of an all-reduce with its epilogue. The links see only the all-reduce.

template <class AnyLaunch> struct WithNorm { AnyLaunch launch; Norm norm; };

// Normalises a direct round's tile, once the first warp has heard that the peers have stored theirs.
template <int kPacks> OX_INLINE void run_stored_tile(const Norm& norm, const WaitContext& wait) {
  Tile<kPacks> tile(norm, wait);
  tile.run([] {}, [&](bool exists, u32, u32 start) { return load128_if(exists, norm.output + start); });
  tile.quantize();
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_schedule(const __grid_constant__ WithNorm<Launch> both) {
  extern __shared__ __align__(16) u8 shared[];
  const Launch& launch = both.launch;
  const Norm& norm = both.norm;
  u64 progress = 0;
  // A veto changes the slices, in all blocks alike.
  bool is_round = false, has_own_slices = false;
  u32 wave = 0;
#ifdef OX_DIRECT_ROUND
  if (launch.round.operands != 0) {
    if (threadIdx.x / kWarp == Notices::kPostingWarp) {
      await_previous_kernel();
      progress = load64(launch.wait.states + (launch.first_block + blockIdx.x) * sizeof(BlockState) + kStateTicks) + 1;
    }
#ifdef OX_STAGES
    is_round = DirectRoundBlock<Kernel>(launch, (u64*)shared).run([&](const DirectRoundBlock<Kernel>& round, RoundSlice slice) {
      wave = move_in_stages(round, slice, norm, launch.wait);
    });
#else
    is_round = DirectRoundBlock<Kernel>(launch, (u64*)shared).run();
#endif
    has_own_slices = true;
  }
#endif
  if (!is_round) {
    has_own_slices &= !Block<Kernel>::run_alone(launch, shared);
    __syncthreads();
    progress = 0;
  }
#if defined(OX_DIRECT_ROUND) && !defined(OX_STAGES)
  if (has_own_slices && norm.tiles.rows != 0) {
    if (norm.tiles.bytes <= 2 * kTileStride) return run_stored_tile<2>(norm, launch.wait);
    return run_stored_tile<4>(norm, launch.wait);
  }
#endif
  const bool has_own_rows = has_own_slices && norm.follows_slices && norm.lead_bytes == 0;
  const Notices notices(launch, norm);
  if (!has_own_rows) notices.post(progress);
  if (blockIdx.x >= norm.blocks_with_rows) return;
  FusedRows rows(norm, wave, norm.waves);
  rows.prepare();
  if (has_own_rows ? all_threads_arrive() : notices.await_all()) rows.run();
}

#ifdef OX_SHORT
template <int kPacks> OX_INLINE void run_short(const WithNorm<ShortLaunch>& both) {
  extern __shared__ __align__(16) u8 shared[];
  __shared__ Slot slots[kMaxThreads];
  ShortBlock<Kernel, true> block(both.launch, slots, __cvta_generic_to_shared(shared));
  Tile<kPacks> tile(both.norm, both.launch.wait);
  block.run_rounds();
  tile.run([&] { block.leave(); }, [&](bool exists, u32 within_tile, u32) { return *(const Word128*)(shared + (exists ? within_tile : 0)); });
  // Most calls end here, and fetch no further code.
  if ((both.norm.quantized == 0) & !block.is_wipe_due()) asm volatile("exit;");
  tile.quantize();
  block.wipe_if_due();
}

// Within one kernel these would run short of registers.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_short(const __grid_constant__ WithNorm<ShortLaunch> both) { run_short<1>(both); }
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_short_2(const __grid_constant__ WithNorm<ShortLaunch> both) { run_short<2>(both); }
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_short_4(const __grid_constant__ WithNorm<ShortLaunch> both) { run_short<4>(both); }
#endif
