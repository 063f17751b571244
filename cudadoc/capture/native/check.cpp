// Protection's check for the common operators, without Python. It sits in front of the Python kernel of each
// operator that has a rule, and can only let a good call through: whatever it doubts or does not know goes to that
// kernel, which alone judges and reports. library.py loads it, and tells it the rules.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/stack.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <map>
#include <mutex>
#include <thread>

// Declared here, so that building needs none of Python's headers.
extern "C" int PyGILState_Check();
extern "C" void* PyEval_SaveThread();
extern "C" void PyEval_RestoreThread(void*);

// These three are mirrored in library.py.
enum Form : int64_t { kPythonOnly, kAlongDim, kOnePerDim, kWeights, kProbabilities };
struct Rule {
  int64_t form, index_at, table_at, dim, dim_at, wraps, ignore_at, counts_by_table;  // a position of -1 is none
};
struct Shared {
  std::atomic<int64_t> paused, left_to_python, checks, waits, nanoseconds;
};
extern "C" {
Shared cudadoc_shared;
}

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using Arguments = c10::ArrayRef<c10::IValue>;
using Clock = std::chrono::steady_clock;

constexpr int64_t kWhole = 8192;      // more elements are reduced on the device, and only the extremes are copied
constexpr int64_t kScratch = 1 << 20;  // Python takes a larger argument in pieces, if checking needs a copy of it
constexpr size_t kMaxRunKeys = 1 << 16;
constexpr DispatchKeySet kBelow(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

// The operator's number, the highest index, the device's number and the table's address.
using RunKey = std::tuple<int64_t, int64_t, int64_t, int64_t>;
std::mutex runs_lock;
std::map<RunKey, int64_t>& runs = *new std::map<RunKey, int64_t>;  // other threads may still count at exit

torch::Library* library = nullptr;
DispatchKey watched = DispatchKey::CUDA;
const volatile int* sync_debug_mode = nullptr;
thread_local bool busy = false;  // inside an operator that was already checked: embedding, not its index_select

struct Busy {
  Busy() { busy = true; }
  ~Busy() { busy = false; }
};

struct WithoutGil {
  void* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  ~WithoutGil() noexcept(false) {  // Python ends a daemon thread here by unwinding it
    if (thread) PyEval_RestoreThread(thread);
  }
};

// Only the default stream is sure not to be in a graph capture, which a copy or a reduction would spoil.
bool can_read(const Tensor& tensor) {
  if (tensor.is_neg() || tensor._is_zerotensor() || tensor.layout() != at::kStrided) return false;
  if (!tensor.is_cuda()) return tensor.is_cpu() && !tensor.is_pinned();  // a queued copy may still be filling it
  return c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(tensor.device()).id() == 0;
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor.contiguous();
  cudadoc_shared.waits++;
  return tensor.to(tensor.options().device(at::kCPU), false, false, at::MemoryFormat::Contiguous);
}

// With each expanded dimension cut down to one element.
Tensor compact(const Tensor& tensor) {
  c10::DimVector sizes(tensor.sizes());
  for (size_t dim = 0; dim < sizes.size(); dim++)
    if (!tensor.stride(dim)) sizes[dim] = 1;
  return tensor.sizes().equals(sizes) ? tensor : tensor.as_strided(sizes, tensor.strides());
}

// NaN is both the lowest and the highest.
Tensor extremes(const Tensor& values, std::optional<int64_t> dim) {
  auto [lowest, highest] = values.aminmax(dim);
  return at::stack({lowest, highest}, -1);
}

template <class Number, class Test>
bool all_of(const Tensor& host, Test test) {
  const Number* values = host.const_data_ptr<Number>();
  bool good = true;
  for (int64_t at = 0, count = host.numel(); at < count; at++) good &= test(values[at]);
  return good;
}

bool indices_within(const Tensor& index, int64_t low, int64_t high, std::optional<int64_t> ignore) {
  bool is_long = index.scalar_type() == at::kLong;
  if (!index.numel() || (!is_long && index.scalar_type() != at::kInt) || !can_read(index)) return false;
  auto values = compact(index);
  if (values.numel() > kWhole) {
    if (values.numel() > kScratch && (ignore || !values.is_contiguous())) return false;
    if (ignore && !is_long) return false;  // comparing would cut the ignored value down to 32 bits
    values = extremes(ignore ? values.masked_fill(values.eq(*ignore), low) : values, std::nullopt);
  }
  auto test = [=](int64_t value) { return (low <= value && value <= high) || value == ignore; };
  return is_long ? all_of<int64_t>(on_host(values), test) : all_of<int32_t>(on_host(values), test);
}

bool can_read_reals(const Tensor& tensor) {
  return tensor.numel() && tensor.is_floating_point() && can_read(tensor) &&
         (tensor.numel() <= kScratch || tensor.is_contiguous());
}

bool are_probabilities(const Tensor& tensor) {
  if (!can_read_reals(tensor)) return false;
  auto host = on_host(tensor.numel() > kWhole ? extremes(tensor, std::nullopt) : tensor).to(at::kDouble);
  return all_of<double>(host, [](double value) { return 0 <= value && value <= 1; });
}

// Each is finite and not negative, and each row has one above zero.
bool are_weights(const Tensor& tensor) {
  if (!tensor.dim() || !can_read_reals(tensor) || tensor.numel() / tensor.size(-1) > kWhole) return false;
  auto host = on_host(tensor.numel() > kWhole ? extremes(tensor, -1) : tensor).to(at::kDouble);
  const double* values = host.const_data_ptr<double>();
  for (int64_t row = 0, width = host.size(-1), count = host.numel(); row < count; row += width)
    if (std::none_of(values + row, values + row + width, [](double value) { return value > 0; })) return false;
  return all_of<double>(host, [](double value) { return 0 <= value && std::isfinite(value); });
}

struct Operator {
  int64_t number;
  Rule rule;
  c10::SafeKernelFunction python;

  // As in runs.py, a call is counted under the key of its first check.
  bool passes(Arguments arguments, std::optional<RunKey>& key) const {
    switch (rule.form) {
      case kAlongDim:
        return along(arguments, arguments[rule.index_at].toTensor(),
                     rule.dim_at < 0 ? rule.dim : arguments[rule.dim_at].toInt(), key);
      case kOnePerDim:
        return one_per_dim(arguments, key);
      case kWeights:
        // With replacement, the sum of a row in half precision matters too.
        if (arguments[0].toTensor().scalar_type() == at::kHalf && arguments[2].toBool()) return false;
        key.emplace(number, -1, arguments[0].toTensor().get_device(), 0);
        return are_weights(arguments[0].toTensor());
      default:
        key.emplace(number, 1, arguments[1].toTensor().get_device(), 0);
        return are_probabilities(arguments[0].toTensor()) && are_probabilities(arguments[1].toTensor());
    }
  }

  bool along(Arguments arguments, const Tensor& index, int64_t dim, std::optional<RunKey>& key) const {
    const Tensor& table = arguments[rule.table_at].toTensor();
    if (dim < -table.dim() || dim >= table.dim() || !table.numel()) return false;
    int64_t size = table.size(dim);
    std::optional<int64_t> ignore;
    if (rule.ignore_at >= 0) ignore = arguments[rule.ignore_at].toInt();
    int64_t address = rule.counts_by_table ? int64_t(table.const_data_ptr()) : 0;
    if (!key) key.emplace(number, size - 1, table.get_device(), address);
    return indices_within(index, rule.wraps ? -size : 0, size - 1, ignore);
  }

  bool one_per_dim(Arguments arguments, std::optional<RunKey>& key) const {
    int64_t dim = 0;
    for (const auto& entry : arguments[rule.index_at].toListRef()) {
      if (entry.isNone() || !entry.toTensor().defined())
        dim++;
      else if (const Tensor& index = entry.toTensor(); index.dtype() == at::kBool || index.dtype() == at::kByte)
        dim += index.dim();
      else if (!along(arguments, index, dim++, key))
        return false;
    }
    return true;
  }

  bool lets_through(Arguments arguments) const {
    if (rule.form == kPythonOnly || number == cudadoc_shared.left_to_python || *sync_debug_mode) return false;
    auto start = Clock::now();
    WithoutGil waiting;
    std::optional<RunKey> key;
    try {
      // Autograd, autocast, vmap and the user's modes have had their turn, and must not see these calls.
      c10::impl::ExcludeDispatchKeyGuard unseen(
          DispatchKeySet(DispatchKeySet::FULL) - kBelow - DispatchKeySet(DispatchKey::BackendSelect));
      if (!passes(arguments, key)) return false;
    } catch (const std::exception&) {  // a full or dead GPU, which the Python path meets in turn and deals with
      return false;
    }
    if (!key) return true;  // it has only masks
    cudadoc_shared.checks++;
    cudadoc_shared.nanoseconds += std::chrono::nanoseconds(Clock::now() - start).count();
    std::lock_guard lock(runs_lock);
    if (runs.size() < kMaxRunKeys || runs.count(*key)) runs[*key]++;
    return true;
  }
};

class Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(Operator known) : known_(std::move(known)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    if (busy) return op.redispatchBoxed(keys & kBelow, stack);
    if (cudadoc_shared.paused) return known_.python.callBoxed(op, keys, stack);
    if ((keys & kBelow).highestPriorityTypeId() != watched) return op.redispatchBoxed(keys & kBelow, stack);
    Busy outermost;
    if (known_.lets_through(torch::jit::last(*stack, op.schema().arguments().size())))
      op.redispatchBoxed(keys & kBelow, stack);
    else
      known_.python.callBoxed(op, keys, stack);
  }

 private:
  const Operator known_;
};

}  // namespace

// The trial in a child process watches the CPU, so that it never touches a GPU.
extern "C" void cudadoc_begin(const int* sync_debug, bool on_cpu) {
  sync_debug_mode = sync_debug;
  watched = on_cpu ? DispatchKey::CPU : DispatchKey::CUDA;
}

// Goes in front of the Python kernels of these operators, which it numbers from 0. Returns the reason if it cannot.
extern "C" const char* cudadoc_install(int64_t count, const char** names, const char** overloads, const Rule* rules) {
  struct Quiet : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard no_override_warning(&quiet);
  // No thread may read an entry of the dispatcher's tables while it changes. The caller holds the GIL, so any thread
  // that uses these operators soon waits for it in a Python kernel.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  try {
    library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::BackendSelect, "cudadoc", 0);
    for (int64_t number = 0; number < count; number++) {
      auto op = c10::Dispatcher::singleton().findSchemaOrThrow(names[number], overloads[number]);
      Operator known{number, rules[number], op.getComputedKernelForDispatchKey(DispatchKey::BackendSelect)};
      library->impl(c10::toString(op.operator_name()).c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(known))));
    }
    return nullptr;
  } catch (const std::exception& error) {
    static std::string reason;
    return (reason = error.what()).c_str();
  }
}

extern "C" void cudadoc_remove() { delete std::exchange(library, nullptr); }

// How many calls have passed here. An address of 0 is any table.
extern "C" int64_t cudadoc_runs(int64_t number, int64_t high, int64_t device, int64_t address) {
  std::lock_guard lock(runs_lock);
  int64_t total = 0;
  for (auto& [key, count] : runs)
    if (key == RunKey(number, high, device, address ? address : std::get<3>(key))) total += count;
  return total;
}

extern "C" void cudadoc_forget_runs() {
  std::lock_guard lock(runs_lock);
  runs.clear();
}
