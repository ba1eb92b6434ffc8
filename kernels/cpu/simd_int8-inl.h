// Attention's loops over int8 rows. Included by simd.cpp once for each instruction set.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

inline void pack_for_int8(const float* row, int64_t size, DType /*type*/, float* packed) {
  std::copy_n(row, size, packed);
}

inline void dot_int8(const DotArgs& args) { dot_rows<int8_t>(args); }

// A value's scale goes into its weights, so that its bytes need only be converted.
inline void mix_int8(const MixArgs& given) {
  const MixArgs args = given;  // a copy that the stores cannot alias
  for (int64_t first = 0; first < args.steps; first += kTileSteps) {
    for (int64_t step = first; step < std::min(first + kTileSteps, args.steps); ++step) {
      const int8_t* rows[kRuns];
      for (int run = 0; run < kRuns; ++run)
        rows[run] = int8_bytes(args.runs[run]) + step * int8_row_bytes(args.head_dim);
      const Four scales = scales_of(rows, args.head_dim);
      for (int64_t row = 0; row < args.num_rows; ++row) {
        float* weights = args.weights + row * kMixLine + step * kRuns;
        hn::StoreU(hn::Mul(hn::LoadU(kFour, weights), scales), kFour, weights);
      }
    }
    mix_steps<int8_t>(args, first);
  }
}

inline void unmix_int8(const float* sums, int64_t head_dim, float factor, float* output) {
  for (int64_t i = 0; i < head_dim; ++i) output[i] = sums[i] * factor;
}

inline void int8_squared_norms(const Bf16* keys, int64_t num_tokens, int64_t head_dim,
                               float* norms) {
  for (int64_t token = 0; token < num_tokens; ++token) {
    const int8_t* key = int8_bytes(keys) + token * int8_row_bytes(head_dim);
    norms[token] = to_float(int8_tail(key, head_dim).squared_norm);
  }
}

inline void int8_to_floats(const Bf16* row, int64_t head_dim, float* elements) {
  const int8_t* bytes = int8_bytes(row);
  const Vec scale = splat(to_float(int8_tail(bytes, head_dim).scale));
  for (int64_t i = 0; i < head_dim; i += kLanes)
    store(hn::Mul(load(bytes + i), scale), elements + i);
}

inline void int8_to_pairs(const Bf16* row, int64_t head_dim, float* words) {
  const int8_t* bytes = int8_bytes(row);
  const Vec scale = splat(to_float(int8_tail(bytes, head_dim).scale));
  const auto half = hn::Set(kWords, 0x8000U);  // adding it rounds to nearest
  const hn::Rebind<uint16_t, Floats> narrow;
  for (int64_t i = 0; i < head_dim; i += kLanes) {
    const auto bits = hn::Add(hn::BitCast(kWords, hn::Mul(load(bytes + i), scale)), half);
    hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(kInts, hn::ShiftRight<16>(bits))), narrow,
               reinterpret_cast<uint16_t*>(words) + i);
  }
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
