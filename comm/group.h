#pragma once

#include <map>

#include "comm/control_channel.h"
#include "comm/mesh.h"
#include "comm/wire.h"
#include "kernels/cpu/plain_device.h"

namespace sfi {

// The operations between the members of one group, which all must call them in the same order. In
// a group of one they do nothing. Only the worker's thread may call them.
class Group {
 public:
  // A group of one.
  explicit Group(Device& device) : device_(device) {}
  // Without `collectives`, tensors go through host memory.
  Group(Device& device, Job& job, const ControlChannel& control, const Mesh& mesh,
        GroupTransport* collectives);

  const Share& share() const { return share_; }
  int size() const { return share_.split.group_size; }
  int member() const { return share_.member; }
  // The ring indexes in this group.
  const Range& sharers() const { return sharers_; }
  // Of tensors, by this rank so far.
  int64_t sent_bytes() const { return sent_bytes_; }

  // These two are queued like device operations, and may be recorded. The first leaves the same
  // bits on every member.
  void average(DeviceSpan<float> values);
  // `blocks` has one block of the same size for each member.
  template <typename T>
  void all_gather(DeviceSpan<T> blocks) {
    all_gather_bytes(blocks.template as<std::byte>());
  }

  // Device::run_recorded for work that has such operations. NCCL needs all members to record
  // together and to replay together, so a recording serves only while all have the same keys.
  void run_recorded(Device& device, int64_t key, const std::function<void()>& enqueue);

  // Returns every member's value. It goes between the hosts' memories, and waits for no device.
  template <typename T>
  std::vector<T> tell_all(const T& own) {
    if (size() == 1) return {own};
    std::vector<T> all;
    for (const std::string& bytes : swap_texts(wire::encode(own), std::is_trivially_copyable_v<T>))
      all.push_back(wire::decode<T>(bytes));
    return all;
  }
  // For what depends on a member's own clock: the first one's answer, or whether all say yes.
  bool leader_says(bool own) { return tell_all(uint8_t{own}).front() != 0; }
  bool all_say(bool own) { return std::ranges::min(tell_all(uint8_t{own})) != 0; }

  // Tries both tensor operations. Throws InputError if one gives a wrong result.
  void verify();

 private:
  using BytesOf = std::function<std::span<std::byte>(int member)>;

  // Sends each other member `sent(member)`, and fills `received(member)` from it.
  void swap(const BytesOf& sent, const BytesOf& received);
  std::vector<std::string> swap_texts(std::string own, bool are_same_size);
  void all_gather_bytes(DeviceBytes blocks);
  void average_on_host(std::span<float> values);

  Device& device_;
  Share share_;
  Range sharers_{0, 1};
  std::vector<int> ranks_;  // by member
  cpu::PlainDevice host_;
  std::unique_ptr<TensorTransport> host_links_;
  GroupTransport* collectives_ = nullptr;
  std::vector<float> staged_, incoming_;
  int64_t sent_bytes_ = 0;

  struct Recording {
    int64_t key, sent_bytes;
  };
  std::map<std::vector<int64_t>, Recording> recordings_;  // by the members' keys
  int64_t num_recording_resets_ = -1;                     // of all members
};

}  // namespace sfi
