#include <algorithm>

#include "text/jinja/value.h"

namespace sfi::jinja {
namespace {

constexpr size_t kBufferOverheadElements = 2;

}  // namespace

struct List::Buffer {
  std::vector<Value> elements;
  Type type = Type::list;
  int depth = 1;
  bool growable = false;
  size_t num_consumed = 0;      // of a generator
  int64_t start = 0, step = 0;  // of a range
};

Value List::Iterator::operator*() const { return (*list)[index]; }

List::List(std::vector<Value> elements, Type type)
    : buffer_(std::make_shared<Buffer>()), size_(elements.size()) {
  int deepest = 0;
  for (const Value& element : elements) deepest = std::max(deepest, element.depth());
  buffer_->depth = depth_around(deepest);
  buffer_->elements = std::move(elements);
  buffer_->type = type;
}

List List::range(int64_t start, int64_t step, size_t size) {
  List list({}, Type::range);
  list.buffer_->start = start;
  list.buffer_->step = step;
  list.size_ = size;
  return list;
}

List List::concatenate(const List& left, const List& right, Budget& budget) {
  // An element that holds the buffer is as deep as the buffer, so this never makes a cycle.
  const bool in_place = left.buffer_->growable && right.depth() <= left.depth() &&
                        left.begin_ + left.size_ == left.buffer_->elements.size();
  budget.allocate(right.size_ + (in_place ? 0 : left.size_ + kBufferOverheadElements),
                  sizeof(Value));
  List joined = in_place ? left : List({}, left.type());
  Buffer& buffer = *joined.buffer_;
  if (!in_place) {
    buffer.depth = std::max(left.depth(), right.depth());
    buffer.growable = true;
    for (const Value& element : left) buffer.elements.push_back(element);
  }
  for (const Value& element : right) buffer.elements.push_back(element);
  joined.size_ = left.size_ + right.size_;
  return joined;
}

List::Type List::type() const { return buffer_->type; }

int List::depth() const { return buffer_->depth; }

Value List::operator[](size_t index) const {
  if (type() != Type::range) return buffer_->elements[begin_ + index];
  const uint64_t offset = (begin_ + index) * static_cast<uint64_t>(buffer_->step);
  return Value::integer(static_cast<int64_t>(static_cast<uint64_t>(buffer_->start) + offset));
}

List List::sublist(size_t begin, size_t size) const {
  List part = *this;
  part.begin_ += begin;
  part.size_ = size;
  return part;
}

List List::consume(size_t count) const {
  const size_t begin = buffer_->num_consumed;
  count = std::min(count, size_ - begin);
  if (type() == Type::generator) buffer_->num_consumed += count;
  return sublist(begin, count);
}

Value make_list(std::vector<Value> elements, Budget& budget, List::Type type) {
  budget.allocate(elements.size() + kBufferOverheadElements, sizeof(Value));
  return Value(List(std::move(elements), type));
}

}  // namespace sfi::jinja
