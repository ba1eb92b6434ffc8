// What happens when a rank is silent, slow or broken.
#include <latch>

#include "tests/support/checks.h"
#include "tests/support/cluster.h"

namespace sfi::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(ControlChannel, ASilentRankIsNamedOnEveryOther) {
  std::latch others_done(2);
  run_as_threads(3, [&](Job& job) {
    if (job.rank() == 2) {
      others_done.wait();
      return;
    }
    ControlChannel control(job, Seconds(1));
    EXPECT_THAT([&] { control.receive(Mailbox::worker); },
                ThrowsMessage<PeerError>(HasSubstr("rank 2")));
    EXPECT_THROW(control.wait_until([] { return false; }), PeerError);
    others_done.count_down();
  });
}

TEST(ControlChannel, NobodyWaitsForARankThatHasLeft) {
  for (const int leaver : {0, 1}) {
    run_as_threads(3, [&](Job& job) {
      ControlChannel control(job, Seconds(60));
      if (job.rank() == leaver) return;
      EXPECT_THAT(
          [&] { control.all_gather(""); },
          ThrowsMessage<PeerError>(HasSubstr(name_rank(job.hosts(), leaver) + " has left")));
    });
  }
}

TEST(ControlChannel, AnyFailureDuringSetUpIsAgreedOn) {
  run_as_threads(2, [](Job& job) {
    ControlChannel control(job, Seconds(60));
    const auto step = [&] {
      if (job.rank() == 1) throw std::bad_alloc();
    };
    EXPECT_THAT(refusal([&] { control.agree(step); }), HasSubstr("on rank 1"));
  });
}

TEST(ControlChannel, ABusyRankIsLeftAlone) {
  run_as_threads(2, [](Job& job) {
    ControlChannel control(job, Seconds(1));
    if (job.rank() == 1) std::this_thread::sleep_for(Seconds(2.5));
    EXPECT_THAT(control.all_gather("here"), testing::ElementsAre("here", "here"));
  });
}

TEST(ControlChannel, AFailureEndsAWaitInTheRing) {
  std::latch connected(3);  // an earlier failure would end a wait of the setup instead
  run_as_threads(3, [&](Job& job) {
    ControlChannel control(job, Seconds(60));
    const std::unique_ptr<Device> device = device_kinds().front().make(1);
    Communicator communicator(*device, control, job.open_tensors(*device, control));
    connected.arrive_and_wait();
    if (job.rank() == 1) {
      control.fail("out of memory");
      return;
    }
    EXPECT_THAT([&] { communicator.verify(); },
                ThrowsMessage<PeerError>(HasSubstr("out of memory")));
  });
}

TEST(ControlChannel, AStepThatStandsStillEndsTheJob) {
  for (const int num_ranks : {1, 3}) {
    run_as_threads(num_ranks, [&](Job& job) {
      ControlChannel control(job, Seconds(1));
      const Pulse::Scope step = job.rank() == num_ranks - 1
                                    ? control.pulse().watch_step()
                                    : Pulse::Scope(control.pulse(), Activity::idle);
      EXPECT_THAT([&] { control.receive(Mailbox::coordinator); },
                  ThrowsMessage<PeerError>(
                      HasSubstr(name_rank(job.hosts(), num_ranks - 1) + " has stood still")));
    });
  }
}

TEST(ControlChannel, ASlowStepIsLeftAloneWhileItsPeerWaitsForTensors) {
  std::atomic<bool> done = false;
  run_as_threads(2, [&](Job& job) {
    ControlChannel control(job, Seconds(1));
    const Pulse::Scope step = control.pulse().watch_step();
    if (job.rank() == 1) {
      for (int read = 0; read < 8; ++read) std::this_thread::sleep_for(Seconds(0.3));
      done = true;
    }
    const Pulse::Scope waiting(control.pulse(), Activity::in_transfer);
    EXPECT_NO_THROW(control.wait_until([&] { return done.load(); }));
  });
}

TEST(ControlChannel, AnyRankCanAskAllToStop) {
  run_as_threads(3, [](Job& job) {
    ControlChannel control(job, Seconds(60));
    if (job.rank() == 2) control.ask_to_stop(Stop::drain);
    control.all_gather("");
    EXPECT_EQ(control.stop_asked(), Stop::drain);
  });
}

// Delivers nothing, as a transport that drops its data would.
class DeafTransport : public TensorTransport {
 public:
  void pass(Neighbours /*ranks*/, ConstDeviceBytes /*to_next*/,
            DeviceBytes /*from_previous*/) override {}
  void exchange(std::span<const Transfer> /*sends*/,
                std::span<const Transfer> /*receives*/) override {}
};

TEST(Communicator, TheTrialFindsATransportThatLosesData) {
  run_as_threads(2, [](Job& job) {
    ControlChannel control(job, Seconds(60));
    const std::unique_ptr<Device> device = device_kinds().front().make(1);
    Communicator communicator(*device, control, std::make_unique<DeafTransport>());
    EXPECT_THAT(refusal([&] { communicator.verify(); }), HasSubstr("UCX_TLS"));
  });
}

}  // namespace
}  // namespace sfi::test
