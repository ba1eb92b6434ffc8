#include <vector>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"
#include "kernels/cpu/stored_rows.h"

namespace sfi::cpu {
namespace {

// What the choice of blocks adds to a token's logit.
double chosen_offset(const AttentionArgs& args, const AttentionGroup& group, int64_t kv_head,
                     const AttentionPage& page, int64_t token) {
  const BlockChoice& choice = args.choice;
  if (choice.uses.empty()) return 0;
  const BlockUse* uses = choice.of(group, kv_head, args.heads.num_kv_heads, page.evidence_index);
  if (choice.of_means)
    return uses[token] == BlockUse::mean ? std::log(kBlockTokens) : kMinusInfinity;
  return uses[token / kBlockTokens] == BlockUse::whole ? 0 : kMinusInfinity;
}

struct SeenToken {
  double logit;
  const Bf16* value;
};

// Also writes the row's evidence.
std::vector<SeenToken> see_tokens(const AttentionArgs& args, const AttentionGroup& group,
                                  const AttentionRow& row, int64_t head) {
  const int64_t size = args.heads.head_dim;
  const int64_t kv_head = head / args.heads.group_size();
  const int64_t line = row.evidence.first_line + head % args.heads.group_size();
  const int64_t row_size = args.heads.kv_row_size();
  const KvRows layout = KvRows::paged({}, row_size);
  const float* query = args.queries.address() + row.query_offset + head * size;
  std::vector<SeenToken> seen;
  for (int64_t index = 0; index < group.num_pages; ++index) {
    const AttentionPage& page = args.pages.address()[group.first_page + index];
    for (int64_t token = hidden_tokens(page, row.position, args.window);
         token < visible_tokens(page, row.position); ++token) {
      const double offset = chosen_offset(args, group, kv_head, page, token);
      if (offset == kMinusInfinity) continue;
      const Bf16* key =
          args.kv.address() + page.offset + kv_head * layout.head_stride + token * row_size;
      const double logit = stored_dot(args.heads, query, key) * args.scale + offset;
      seen.push_back({logit, key + layout.value_offset});
      if (row.evidence.offset < 0) continue;
      evidence_line(args, row.evidence, page, kv_head, line)[token] = static_cast<float>(logit);
      if (line != 0) continue;
      evidence_line(args, row.evidence, page, kv_head, row.evidence.num_lines - 1)[token] =
          static_cast<float>(stored_squared_norm(args.heads, key));
    }
  }
  return seen;
}

void attend_head(const AttentionArgs& args, const AttentionGroup& group, const AttentionRow& row,
                 int64_t head) {
  const HeadPartial partial(args.heads, args.partials.address(), row.partial_index, head);
  if (!args.merge) partial.clear();
  const std::vector<SeenToken> seen = see_tokens(args, group, row, head);
  if (seen.empty()) return;
  const double highest = std::ranges::max(seen, {}, &SeenToken::logit).logit;
  double total = 0;
  std::vector<double> sums(args.heads.head_dim);
  for (const SeenToken& token : seen) {
    const double weight = std::exp(token.logit - highest);
    total += weight;
    for (int64_t i = 0; i < std::ssize(sums); ++i)
      sums[i] += weight * stored_element(args.heads, token.value, i);
  }
  std::vector<float> output(sums.size());
  for (size_t i = 0; i < sums.size(); ++i) output[i] = static_cast<float>(sums[i] / total);
  partial.merge(output.data(), static_cast<float>(highest + std::log(total)));
}

}  // namespace

void PlainDevice::attend(const AttentionArgs& args) {
  const int64_t num_heads = args.heads.num_heads;
  for (const AttentionGroup& group : std::span(args.groups.address(), args.groups.size())) {
    threads_.for_each(group.num_rows * num_heads, [&](int64_t task, Scratch&) {
      const AttentionRow& row = args.rows.address()[group.first_row + task / num_heads];
      attend_head(args, group, row, task % num_heads);
    });
  }
}

}  // namespace sfi::cpu
