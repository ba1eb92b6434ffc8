// Memory, and the operations that are linear in what they touch.
#include "kernels/cpu/plain_device.h"

#include <cstring>
#include <new>

#include "common/files.h"
#include "common/mapped_memory.h"
#include "kernels/cpu/limits.h"
#include "kernels/cpu/row_math.h"
#include "kernels/cpu/stored_rows.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kHugePageBytes = 2 * kMiB;
constexpr int64_t kRowsPerTask = 16;

// Rotates the pairs (i, i + half) in place.
void rotate_head(float* head, const Norm* norm, const float* turns, int64_t half) {
  if (norm != nullptr) apply_norm(*norm, head, head);
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i];
    const float second = head[half + i];
    head[i] = first * turns[i] - second * turns[half + i];
    head[half + i] = second * turns[i] + first * turns[half + i];
  }
}

// Brings a query or a key into the basis in which int8 keys are stored.
void mix_channels(const RotateArgs& args, int64_t kv_head, bool is_key, float* head) {
  const int64_t half = args.heads.head_dim / 2;
  const float* factors = args.key_factors.address() + kv_head * half;
  for (int64_t i = 0; i < half; ++i) {
    const float factor = is_key ? 1 / factors[i] : factors[i];
    head[i] *= factor;
    head[half + i] *= factor;
  }
  hadamard(head, 2 * half);
}

void rotate_row(const RotateArgs& args, int64_t row, float* key) {
  const HeadShape& heads = args.heads;
  const int64_t size = heads.head_dim;
  const bool mixes = heads.kv_type == KvType::int8;
  const float* projected = row_of(args.projected, row);
  const int64_t half = args.num_turned() / 2;
  const float* turns = args.turns.address() + row * 2 * half;
  const auto& [rate, period] = args.growth;
  const int32_t num_periods = rate == 0 ? 0 : args.positions.address()[row] / period;
  const float growth = 1 + rate * std::log1p(static_cast<float>(num_periods));
  for (int64_t head = 0; head < heads.num_heads; ++head) {
    float* query = args.queries.address() + row * heads.query_size() + head * size;
    std::copy_n(projected + args.column_of(head), size, query);
    rotate_head(query, args.query_norm, turns, half);
    for (int64_t i = 0; growth != 1 && i < size; ++i) query[i] *= growth;
    if (mixes) mix_channels(args, head / heads.group_size(), false, query);
  }
  for (int64_t head = 0; head < heads.num_kv_heads; ++head) {
    const float* raw_key = projected + args.column_of(heads.num_heads + head);
    const float* value = raw_key + heads.key_size();
    std::copy_n(raw_key, size, key);
    rotate_head(key, args.key_norm, turns, half);
    const float squared_norm = sum_of_squares(key, size);
    if (mixes) mix_channels(args, head, true, key);
    Bf16* to = args.kv.data.address() + args.kv_offsets.address()[row] + head * args.kv.head_stride;
    store_row(heads, key, squared_norm, to);
    store_row(heads, value, 0, to + args.kv.value_offset);
  }
}

}  // namespace

std::string PlainDevice::description() const {
  return fmt::format("CPU, plain loops, {} thread{}", num_threads(), num_threads() == 1 ? "" : "s");
}

DeviceLimits PlainDevice::measure_limits(DeviceBytes scratch) {
  return measure_cpu_limits(*this, scratch, threads_, nullptr);
}

DeviceMemory PlainDevice::allocate(int64_t bytes) {
  if (bytes < kHugePageBytes) {
    constexpr std::align_val_t kLine{64};
    return {static_cast<std::byte*>(::operator new(bytes, kLine)),
            [](std::byte* address) { ::operator delete(address, kLine); }};
  }
  DeviceMemory memory = map_memory(bytes);
  if (!memory)
    refuse("cannot allocate {}: {}. Lower --kv-device", format_bytes(bytes), system_reason());
  return memory;
}

Weight PlainDevice::load(const HostTensor& tensor) {
  return {tensor.type,
          tensor.rows,
          tensor.columns,
          {tensor.bytes.data(), [](const void*) {}},
          tensor.scale_shift};
}

std::vector<Weight> PlainDevice::load_stack(std::span<const HostTensor> tensors) {
  std::vector<Weight> weights;
  for (const HostTensor& tensor : tensors) weights.push_back(load(tensor));
  return weights;
}

void PlainDevice::upload(std::span<const std::byte> from, DeviceBytes to) {
  expect(std::ssize(from) == to.size(), "an upload that fills its target");
  std::ranges::copy(from, to.address());
}

void PlainDevice::download(ConstDeviceBytes from, std::span<std::byte> to) {
  expect(from.size() == std::ssize(to), "a download that fills its target");
  std::copy_n(from.address(), from.size(), to.data());
}

void PlainDevice::embed(const EmbedArgs& args) {
  const Weight& table = args.table;
  with_elements(table.type, table.data.get(), [&](const auto* elements) {
    for (int64_t row = 0; row < args.output.count; ++row) {
      const Token token = args.tokens.address()[row];
      if (token < 0) {
        std::fill_n(row_of(args.output, row), table.columns, 0.0F);
        continue;
      }
      const Scales scales = table.scales();
      for (int64_t i = 0; i < table.columns; ++i) {
        row_of(args.output, row)[i] =
            to_float(elements[token * table.columns + i]) * scales.at(token, i) * args.scale;
      }
    }
  });
}

void PlainDevice::rotary(const RotaryArgs& args) {
  const int64_t half = args.frequencies.size();
  for (int64_t row = 0; row < args.positions.size(); ++row) {
    float* turns = args.turns.address() + row * 2 * half;
    for (int64_t i = 0; i < half; ++i) {
      const double angle = args.positions.address()[row] * args.frequencies.address()[i];
      turns[i] = static_cast<float>(args.magnitude * std::cos(angle));
      turns[half + i] = static_cast<float>(args.magnitude * std::sin(angle));
    }
  }
}

void PlainDevice::rotate(const RotateArgs& args) {
  threads_.for_ranges(args.projected.count, kRowsPerTask,
                      [&](int64_t begin, int64_t end, Scratch& scratch) {
                        float* key = scratch.get(args.heads.head_dim);
                        for (int64_t row = begin; row < end; ++row) rotate_row(args, row, key);
                      });
}

void PlainDevice::merge(const MergeArgs& call) {
  const auto& [heads, from, into] = call;
  const int64_t size = partial_size(heads);
  threads_.for_ranges(into.size() / size, kRowsPerTask, [&](int64_t begin, int64_t end, Scratch&) {
    for (int64_t row = begin; row < end; ++row) {
      const float* other = from.address() + row * size;
      for (int64_t head = 0; head < heads.num_heads; ++head) {
        HeadPartial(heads, into.address(), row, head)
            .merge(other + head * heads.head_dim, other[heads.query_size() + head]);
      }
    }
  });
}

void PlainDevice::pack(const PackArgs& args) {
  for (int64_t row = 0; row < args.rows.count; ++row) {
    const float* from = args.rows.data.address() + row * args.rows.stride;
    auto* to = reinterpret_cast<Bf16*>(args.packed.address() + row * args.row_bytes());
    for (int64_t i = 0; i < args.num_narrow; ++i) to[i] = to_bf16(from[i]);
    std::copy(from + args.num_narrow, from + args.rows.stride,
              reinterpret_cast<float*>(to + args.num_narrow));
  }
}

void PlainDevice::unpack(const PackArgs& args) {
  for (int64_t row = 0; row < args.rows.count; ++row) {
    const auto* from =
        reinterpret_cast<const Bf16*>(args.packed.address() + row * args.row_bytes());
    float* to = args.rows.data.address() + row * args.rows.stride;
    for (int64_t i = 0; i < args.num_narrow; ++i) to[i] = to_float(from[i]);
    std::copy_n(reinterpret_cast<const float*>(from + args.num_narrow),
                args.rows.stride - args.num_narrow, to + args.num_narrow);
  }
}

void PlainDevice::copy_kv(const CopyKvArgs& args) {
  constexpr int64_t kMovesPerTask = 4096;
  constexpr int64_t kLookahead = 8;  // rows lie far apart, so fetch several at once
  const KvMove* moves = args.moves.address();
  const int64_t bytes = args.row_size * int64_t{sizeof(Bf16)};
  threads_.for_ranges(args.moves.size(), kMovesPerTask, [&](int64_t begin, int64_t end, Scratch&) {
    for (int64_t i = begin; i < end; ++i) {
      const Bf16* later = args.from.data.address() + moves[std::min(i + kLookahead, end - 1)].from;
      for (int64_t at = 0; at < args.row_size; at += 32) {
        __builtin_prefetch(later + at);
        __builtin_prefetch(later + args.from.value_offset + at);
      }
      const Bf16* from = args.from.data.address() + moves[i].from;
      Bf16* to = args.to.data.address() + moves[i].to;
      std::memcpy(to, from, bytes);
      std::memcpy(to + args.to.value_offset, from + args.from.value_offset, bytes);
    }
  });
}

}  // namespace sfi::cpu
