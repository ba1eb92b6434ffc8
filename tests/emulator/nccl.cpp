// Stand-ins for NCCL, declared by NVIDIA's own header.
//
// A message is a file in a folder that the unique id names, so ranks may be threads or processes.
// As in NCCL, a send ends only once it has been received, and both ends must give the same size.
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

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

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
