#include "worker/slow/selection.h"

namespace sfi {

void Selection::run(const SelectorArgs& args, int decoding_rank,
                    DeviceSpan<RankedCandidate> selected) {
  const int rank = communicator_.rank();
  const Blocks lists = Blocks::equal(communicator_.size(), args.num_lists());

  const Blocks lines = lists.times(args.num_rows);
  const DeviceSpan<float> lse = lse_.resize(lines.total());
  device_.sum_logits({args, lines.of(lse, rank)});
  communicator_.all_gather(lse, lines);

  const DeviceSpan<SelectorSums> sums = sums_.resize(lists.total());
  device_.weigh_candidates({args, lse, lists.of(sums, rank)});
  communicator_.all_gather(sums, lists);

  const Blocks candidates = lists.times(args.budget);
  const DeviceSpan<RankedCandidate> best = best_.resize(candidates.total());
  device_.score_candidates({args, sums, candidates.of(best, rank)});
  communicator_.collect(best, candidates, decoding_rank);

  if (rank == decoding_rank)
    device_.pick_candidates({best, args.num_lists(), args.budget, selected});
}

}  // namespace sfi
