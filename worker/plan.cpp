#include "worker/plan.h"

#include <type_traits>

namespace sfi {
namespace {

template <typename T>
concept Flat = std::is_trivially_copyable_v<T>;

// The fields of the structs that hold vectors, for both directions.
template <typename Archive, typename T>
void visit_fields(Archive& archive, T& value) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, Plan>) {
    archive(value.number, value.sealed, value.holds, value.released, value.freed, value.erasures,
            value.last, value.measured_bytes, value.measures_disk, value.admitted, value.pages,
            value.streams, value.spans, value.tokens, value.run_seconds, value.traces);
  } else if constexpr (std::is_same_v<Plain, Admission>) {
    archive(value.sequence, value.settings, value.decoding_rank, value.num_working_pages,
            value.edits, value.replayed, value.prompt_tail);
  } else if constexpr (std::is_same_v<Plain, Erasure>) {
    archive(value.tenant, value.salt, value.used_before, value.is_for_jobs, value.job_pages);
  } else if constexpr (std::is_same_v<Plain, Observation>) {
    archive(value.sequence, value.position, value.values);
  } else if constexpr (std::is_same_v<Plain, SupportShares>) {
    archive(value.sequence, value.position, value.by_bin);
  } else {
    archive(value.plan_number, value.num_pages, value.capacity, value.num_unwritten,
            value.slow_step_seconds, value.fast_seconds, value.num_fast_rows, value.reads,
            value.limits, value.disk_bytes_per_second, value.num_erased, value.error, value.stored,
            value.traffic, value.began_at, value.ended_at, value.events);
  }
}

class Writer {
 public:
  template <typename... Fields>
  void operator()(const Fields&... fields) {
    (write(fields), ...);
  }
  std::string take() { return std::move(bytes_); }

 private:
  template <typename T>
  void write(const T& value) {
    if constexpr (Flat<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      visit_fields(*this, value);
    }
  }
  template <typename T>
  void write(const std::vector<T>& values) {
    write(values.size());
    for (const T& value : values) write(value);
  }

  void write(const std::string& text) { write(std::vector(text.begin(), text.end())); }

  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }
  template <typename T>
  T next() {
    T value{};
    read(value);
    return value;
  }

 private:
  template <typename T>
  void read(T& value) {
    if constexpr (Flat<T>) {
      expect(bytes_.size() >= sizeof value, "a whole control message");
      bytes_.remove_prefix(bytes_.copy(reinterpret_cast<char*>(&value), sizeof value));
    } else {
      visit_fields(*this, value);
    }
  }
  template <typename T>
  void read(std::vector<T>& values) {
    const auto size = next<size_t>();
    expect(size <= bytes_.size(), "a whole control message");
    values.resize(size);
    for (T& value : values) read(value);
  }

  void read(std::string& text) {
    const auto characters = next<std::vector<char>>();
    text.assign(characters.begin(), characters.end());
  }

  std::string_view bytes_;
};

template <size_t kIndex = 0>
WorkerMessage read_alternative(Reader& reader, size_t index) {
  if constexpr (kIndex + 1 < std::variant_size_v<WorkerMessage>) {
    if (index > kIndex) return read_alternative<kIndex + 1>(reader, index);
  }
  return reader.next<std::variant_alternative_t<kIndex, WorkerMessage>>();
}

}  // namespace

std::string encode(const Plan& plan) {
  Writer writer;
  writer(plan);
  return writer.take();
}

Plan decode_plan(std::string_view bytes) { return Reader(bytes).next<Plan>(); }

std::string encode(const WorkerMessage& message) {
  Writer writer;
  std::visit([&](const auto& content) { writer(message.index(), content); }, message);
  return writer.take();
}

WorkerMessage decode_worker_message(std::string_view bytes) {
  Reader reader(bytes);
  return read_alternative(reader, reader.next<size_t>());
}

}  // namespace sfi
