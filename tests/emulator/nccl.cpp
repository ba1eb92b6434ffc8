// Stand-ins for NCCL, declared by NVIDIA's own header.
//
// A message is a file in a folder that the unique id names, so ranks may be threads or processes.
// As in NCCL, a send ends only once it has been received, and both ends must give the same size.
// All ranks of a collective operation must have recorded it in a graph together, or none of them.
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "common/files.h"
#include "common/sizes.h"
#include "tests/emulator/gpu.h"
#include "tests/emulator/threads.h"

namespace fs = std::filesystem;
using sfi::emulator::Gpu;
using sfi::emulator::require;

struct ncclComm {  // NOLINT(readability-identifier-naming)
  fs::path folder;
  int rank, size;
  std::vector<int64_t> num_sent, num_received;  // by peer
  int64_t num_groups = 0;
  int64_t num_recorded = 0, num_run = 0;  // of collective operations
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
};

namespace {

struct Message {
  fs::path file;
  char* data;
  size_t bytes;
  bool sends;
  bool written = false;

  // Returns whether it is done.
  bool advance() {
    if (sends && written) return !fs::exists(file);
    if (!sends && !fs::exists(file)) return false;
    Gpu::current().open_memory();
    if (sends) {
      const fs::path draft = file.string() + ".draft";
      std::ofstream(draft, std::ios::binary).write(data, static_cast<std::streamsize>(bytes));
      fs::rename(draft, file);
      written = true;
      return false;
    }
    require(fs::file_size(file) == bytes, "ncclSend and ncclRecv give different sizes");
    std::ifstream(file, std::ios::binary).read(data, static_cast<std::streamsize>(bytes));
    fs::remove(file);
    return true;
  }
};

struct Group {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Message> messages;
};

thread_local Group group;

ncclResult_t post(const void* data, size_t count, ncclDataType_t type, int peer,
                  ncclComm_t communicator, cudaStream_t stream, bool sends) {
  require(type == ncclUint8, "only bytes are emulated");
  if (peer < 0 || peer >= communicator->size) return ncclInvalidArgument;
  Gpu::current().check_range(data, count);
  ncclGroupStart();
  require(group.messages.empty() || (group.communicator == communicator && group.stream == stream),
          "a group with several communicators or streams is not emulated");
  group.communicator = communicator;
  group.stream = stream;
  const int64_t number = (sends ? communicator->num_sent : communicator->num_received)[peer]++;
  const std::string name = fmt::format("{}-{}-{}", sends ? communicator->rank : peer,
                                       sends ? peer : communicator->rank, number);
  group.messages.push_back(
      {communicator->folder / name, static_cast<char*>(const_cast<void*>(data)), count, sends});
  return ncclGroupEnd();
}

// Every rank writes its part for every other, and `finish` gets all parts once they have come. It
// keeps no state between runs, since a graph runs copies of it.
struct Collective {
  ncclComm_t communicator;
  std::string heading;  // the same on all ranks
  const char* own;
  size_t bytes;
  std::function<void(const std::vector<std::string>& parts)> finish;
  std::shared_ptr<bool> aborted = communicator->aborted;
  std::optional<int64_t> number;

  fs::path file(int from, int to) const {
    return communicator->folder / fmt::format("all-{}-{}-{}", from, to, number.value());
  }

  bool operator()() {
    if (*aborted) return true;
    if (sfi::emulator::suffers("stalled-group") && communicator->num_run > 20) return false;
    Gpu::current().open_memory();
    if (!number) {
      number = communicator->num_run++;
      for (int to = 0; to < communicator->size; ++to) {
        const fs::path draft = file(communicator->rank, to).string() + ".draft";
        std::ofstream(draft, std::ios::binary) << heading << std::string_view(own, bytes);
        fs::rename(draft, file(communicator->rank, to));
      }
    }
    for (int from = 0; from < communicator->size; ++from) {
      if (fs::exists(file(from, communicator->rank))) continue;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      return false;
    }
    std::vector<std::string> parts;
    for (int from = 0; from < communicator->size; ++from) {
      const std::string whole = sfi::read_file(file(from, communicator->rank), sfi::kGiB);
      fs::remove(file(from, communicator->rank));
      require(whole.starts_with(heading),
              "ranks differ in a collective operation, its size, or the graph that recorded it");
      parts.push_back(whole.substr(heading.size()));
    }
    finish(parts);
    return true;
  }
};

ncclResult_t post_collective(const char* name, Collective collective, cudaStream_t stream) {
  require(group.depth == 0, "collective operations in a group are not emulated");
  Gpu::current().check_range(collective.own, collective.bytes);
  ++Gpu::current().counters.nccl_collectives;
  collective.heading =
      fmt::format("{} {} {}\n", name, collective.bytes,
                  stream->queue->captured ? ++collective.communicator->num_recorded : 0);
  Gpu::current().enqueue(stream, std::move(collective));
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "invalid argument";
}

const char* ncclGetLastError(ncclComm_t /*communicator*/) { return "emulated"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::string folder = fs::temp_directory_path() / "sfi-nccl-XXXXXX";
  if (folder.size() >= sizeof id->internal || ::mkdtemp(folder.data()) == nullptr)
    return ncclSystemError;
  *id = {};
  std::ranges::copy(folder, id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t initialised = NCCL_CONFIG_INITIALIZER;
  if (config->magic != initialised.magic || rank < 0 || rank >= size ||
      !fs::is_directory(id.internal))
    return ncclInvalidArgument;
  require(config->blocking == 1, "only blocking communicators are emulated");
  // One rank gets an error, and the others wait for it without end.
  if (sfi::emulator::suffers("no-network") && rank == 1) return ncclSystemError;
  while (sfi::emulator::suffers("no-network") || sfi::emulator::suffers("stalled-connection"))
    ::pause();
  *made =
      new ncclComm{id.internal, rank, size, std::vector<int64_t>(size), std::vector<int64_t>(size)};
  const std::ofstream mark((*made)->folder / fmt::format("rank-{}", rank));
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*communicator*/, ncclResult_t* state) {
  *state = ncclSuccess;
  return ncclSuccess;
}

// The last rank to go removes the folder.
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  while (sfi::emulator::suffers("stuck-driver")) ::pause();
  *communicator->aborted = true;
  std::error_code ignored;
  const auto mark_of = [&](int rank) {
    return communicator->folder / fmt::format("gone-{}", rank);
  };
  fs::rename(communicator->folder / fmt::format("rank-{}", communicator->rank),
             mark_of(communicator->rank), ignored);
  bool all_gone = true;
  for (int rank = 0; rank < communicator->size; ++rank)
    all_gone &= fs::exists(mark_of(rank), ignored);
  if (all_gone) fs::remove_all(communicator->folder, ignored);
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0 || group.messages.empty()) return ncclSuccess;
  ++Gpu::current().counters.nccl_groups;
  const bool stalls =
      group.communicator->num_groups++ > 0 &&
      (sfi::emulator::suffers("stalled-link") || sfi::emulator::suffers("stuck-driver"));
  const sfi::emulator::Operation transfer = [stalls, messages = std::exchange(group.messages, {}),
                                             aborted = group.communicator->aborted]() mutable {
    if (*aborted) return true;
    if (stalls) return false;
    std::vector<Message> left;
    for (Message& message : messages) {
      if (!message.advance()) left.push_back(message);
    }
    messages = std::move(left);
    if (!messages.empty()) std::this_thread::sleep_for(std::chrono::microseconds(100));
    return messages.empty();
  };
  Gpu::current().enqueue(group.stream, transfer);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return post(data, count, type, peer, communicator, stream, true);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return post(data, count, type, peer, communicator, stream, false);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  require(type == ncclFloat32 && operation == ncclAvg && from == to,
          "only the average of floats in place is emulated");
  const auto average = [=](const std::vector<std::string>& parts) {
    std::vector<float> values(count);
    auto* means = static_cast<float*>(to);
    std::fill_n(means, count, 0.0F);
    for (const std::string& part : parts) {
      std::memcpy(values.data(), part.data(), part.size());
      for (size_t i = 0; i < count; ++i) means[i] += values[i] / static_cast<float>(parts.size());
    }
  };
  return post_collective(
      "average", {communicator, {}, static_cast<const char*>(from), count * sizeof(float), average},
      stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  require(type == ncclUint8 && from == static_cast<char*>(to) + count * communicator->rank,
          "only gathering bytes in place is emulated");
  Gpu::current().check_range(to, count * communicator->size);
  const auto place = [=](const std::vector<std::string>& parts) {
    for (char* next = static_cast<char*>(to); const std::string& part : parts)
      next += part.copy(next, count);
  };
  return post_collective("gather", {communicator, {}, static_cast<const char*>(from), count, place},
                         stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
