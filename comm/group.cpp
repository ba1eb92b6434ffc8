#include "comm/group.h"

#include "kernels/device_array.h"

namespace sfi {
namespace {

// Up to this size, sending all values to every member is quicker than a second exchange.
constexpr size_t kMostWholeFloats = 4096;

}  // namespace

Group::Group(Device& device, Job& job, const ControlChannel& control, const Mesh& mesh,
             GroupTransport* collectives)
    : device_(device),
      share_(mesh.share_of(job.rank())),
      sharers_(mesh.sharers_of(job.rank())),
      ranks_(mesh.members_of(mesh.group_of(job.rank()))),
      host_links_(job.open_tensors(host_, control)),
      collectives_(collectives) {}

void Group::swap(const BytesOf& sent, const BytesOf& received) {
  std::vector<Transfer> sends, receives;
  const auto transfer = [&](int other, std::span<std::byte> bytes) {
    return Transfer{ranks_[other], {bytes.data(), std::ssize(bytes)}};
  };
  for (int steps = 1; steps < size(); ++steps) {
    const int other = (member() + steps) % size();
    sends.push_back(transfer(other, sent(other)));
    receives.push_back(transfer(other, received(other)));
  }
  host_links_->exchange(sends, receives);
}

std::vector<std::string> Group::swap_texts(std::string own, bool are_same_size) {
  std::vector<size_t> sizes(size(), own.size());
  if (!are_same_size) sizes = tell_all(own.size());
  std::vector<std::string> texts(size());
  for (int other = 0; other < size(); ++other) texts[other].resize(sizes[other]);
  texts[member()] = std::move(own);
  const auto bytes_of = [&](int other) { return std::as_writable_bytes(std::span(texts[other])); };
  swap([&](int) { return bytes_of(member()); }, bytes_of);
  return texts;
}

// Each member averages one part, in the members' order, and then hands that to the others.
void Group::average_on_host(std::span<float> values) {
  const bool is_whole = size() == 2 || values.size() <= kMostWholeFloats;
  const auto part_of = [&](int other) {
    if (is_whole) return values;
    const size_t first = values.size() * other / size();
    return values.subspan(first, values.size() * (other + 1) / size() - first);
  };
  const auto bytes_of = [&](int other) { return std::as_writable_bytes(part_of(other)); };
  const std::span<float> own = part_of(member());
  incoming_.resize(own.size() * size());
  const auto from = [&](int other) {
    return std::span(incoming_).subspan(own.size() * other, own.size());
  };
  swap(bytes_of, [&](int other) { return std::as_writable_bytes(from(other)); });
  std::ranges::copy(own, from(member()).begin());
  float* sums = incoming_.data();
  const size_t count = own.size();
  for (int other = 1; other < size(); ++other) {
    const float* added = from(other).data();
#pragma omp simd
    for (size_t i = 0; i < count; ++i) sums[i] += added[i];
  }
  float* means = own.data();
  const float factor = 1 / static_cast<float>(size());
#pragma omp simd
  for (size_t i = 0; i < count; ++i) means[i] = sums[i] * factor;
  if (!is_whole) swap([&](int) { return bytes_of(member()); }, bytes_of);
}

void Group::average(DeviceSpan<float> values) {
  if (size() == 1 || values.empty()) return;
  sent_bytes_ += 2 * values.size_bytes() * (size() - 1) / size();
  if (collectives_ != nullptr) {
    collectives_->average(values);
    return;
  }
  staged_.resize(values.size());
  device_.download(values.as<std::byte>(), std::as_writable_bytes(std::span(staged_)));
  average_on_host(staged_);
  upload(device_, staged_, values);
}

void Group::all_gather_bytes(DeviceBytes blocks) {
  if (size() == 1 || blocks.empty()) return;
  const int64_t each = blocks.size() / size();
  sent_bytes_ += each * (size() - 1);
  if (collectives_ != nullptr) {
    collectives_->all_gather(blocks);
    return;
  }
  std::vector<std::byte> all = download(device_, blocks);
  const auto block_of = [&](int other) { return std::span(all).subspan(each * other, each); };
  swap([&](int) { return block_of(member()); }, block_of);
  upload(device_, all, blocks);
}

void Group::run_recorded(Device& device, int64_t key, const std::function<void()>& enqueue) {
  if (collectives_ == nullptr) {
    size() == 1 ? device.run_recorded(key, enqueue) : enqueue();
    return;
  }
  std::vector<int64_t> keys;
  int64_t num_resets = 0;
  for (const auto& [its_key, its_resets] :
       tell_all(std::array{key, device.num_recording_resets()})) {
    keys.push_back(its_key);
    num_resets += its_resets;
  }
  if (std::exchange(num_recording_resets_, num_resets) != num_resets) {
    device.drop_recordings();
    recordings_.clear();
  }
  const int64_t before = sent_bytes_;
  const auto [entry, is_new] = recordings_.try_emplace(keys, Recording{std::ssize(recordings_), 0});
  device.run_recorded(entry->second.key, enqueue);
  if (is_new) entry->second.sent_bytes = sent_bytes_ - before;
  sent_bytes_ = before + entry->second.sent_bytes;
}

void Group::verify() {
  constexpr int64_t kFloats = 2 * kMostWholeFloats;
  const auto value_of = [](double of_member, int64_t index) {
    return static_cast<float>(1000 * of_member + static_cast<double>(index % 997));
  };
  std::vector<float> own(kFloats * size());
  for (int64_t i = 0; i < std::ssize(own); ++i) own[i] = value_of(member(), i);
  DeviceArray<float> array(device_);
  average(array.assign(own));
  const std::vector<float> means = download(device_, array.span());
  all_gather(array.assign(own));
  const std::vector<float> gathered = download(device_, array.span());
  for (int64_t i = 0; i < std::ssize(own); ++i) {
    const int64_t sender = i / kFloats;
    if (std::abs(means[i] - value_of((size() - 1) / 2.0, i)) < 0.5F &&
        gathered[i] == value_of(static_cast<double>(sender), i))
      continue;
    refuse(
        "a trial reduction within a group of ranks gave wrong values: choose another transport, "
        "for "
        "example with NCCL_P2P_DISABLE=1 on GPUs or UCX_TLS=tcp,self on CPUs");
  }
}

}  // namespace sfi
