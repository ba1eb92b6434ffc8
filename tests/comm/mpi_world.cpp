// The Communicator suite over MPI and UCX, or with the argument "cuda" over NCCL, on a GPU for each
// rank of one host. Start it with mpirun.
#include <gtest/gtest.h>

#include "comm/launch.h"
#include "tests/comm/world.h"
#include "tests/support/devices.h"

namespace sfi::test {
namespace {

const Rank* this_rank = nullptr;
Group* this_group = nullptr;  // NOLINT(*-avoid-non-const-global-variables)

}  // namespace

void on_every_rank(const std::function<void(const Rank&)>& body) { body(*this_rank); }

void on_every_member(const std::function<void(Device&, Group&)>& body) {
  body(this_rank->device, *this_group);
}

TEST(Mpi, AMessagePastIntMaxArrivesWhole) {
  const auto& [device, control, communicator] = *this_rank;
  if (control.size() != 2) GTEST_SKIP() << "two ranks are enough for 2 GiB each";
  constexpr int64_t kWords = (int64_t{1} << 28) + 1000;
  const std::vector<int64_t> places{0, kWords / 2 - 501, kWords / 2, kWords - 1001, kWords - 1};
  DeviceArray<int64_t> array(device);
  const DeviceSpan<int64_t> buffer = array.resize(kWords);
  for (const int64_t over_ring : {1, 0}) {
    if (control.rank() == 0) {
      for (const int64_t at : places) upload(device, {at + over_ring}, buffer.subspan(at, 1));
    }
    const Transfer transfer{1 - control.rank(), buffer.as<std::byte>()};
    if (over_ring == 1) {
      communicator.all_gather(buffer, {.starts = {0, kWords}, .ends = {kWords, kWords}});
    } else if (control.rank() == 0) {
      communicator.exchange({&transfer, 1}, {});
    } else {
      communicator.exchange({}, {&transfer, 1});
    }
    for (const int64_t at : places)
      EXPECT_EQ(download(device, buffer.subspan(at, 1))[0], at + over_ring);
  }
}

}  // namespace sfi::test

int main(int argc, char** argv) {
  using namespace sfi;
  testing::InitGoogleTest(&argc, argv);
  const std::unique_ptr<Job> job = join_job(Seconds(60)).job;
  ControlChannel control(*job, Seconds(60));
  std::optional<CudaLibrary> cuda;
  if (argc > 1 && std::string_view(argv[1]) == "cuda") cuda = CudaLibrary::load();
  const std::unique_ptr<Device> device =
      cuda ? cuda->open_device(job->rank() % static_cast<int>(cuda->list_gpus().size()))
           : test::device_kinds().front().make(1);
  // All members share every head, so the ring has all ranks too.
  Links links(
      *device, *job, control,
      cuda ? open_nccl(*cuda, *device, control, job->size()) : job->open_tensors(*device, control),
      {job->size()});
  const test::Rank rank{*device, control, links.ring};
  test::this_group = &links.group;
  test::this_rank = &rank;
  const int status = RUN_ALL_TESTS();
  // Closing NCCL drops what a peer has not yet received.
  device->synchronize();
  control.all_gather("");
  return status;
}
