/* What the stand-in libraries are made of. `cargo xtask dist` writes one macro call per symbol.
 *
 * Every exported function takes at most nine words and returns at most one. On x86-64 and aarch64
 * a function of exactly that shape can therefore pass on the arguments of any of them. */

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i
typedef long (*function)(WORDS);

/* The engine's. The first gives null, with errno set, for what it cannot do. */
function rdma_mock_entry(const char *library, const char *name);
int rdma_mock_descriptor(const char *name, long object);

static _Atomic function caches[MOST_SYMBOLS];

/* A forked child joins the fabric by itself, and gets entry points of its own. */
static void forget_entries(void)
{
    for (size_t index = 0; index < MOST_SYMBOLS; index++)
        caches[index] = NULL;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_entries);
}

/* Cancelling a thread unwinds its stack, which must not happen inside the engine. */
static inline bool forward(_Atomic function *cache, const char *name, long *result, WORDS)
{
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    function entry = atomic_load_explicit(cache, memory_order_acquire);
    if (!entry)
        atomic_store(cache, entry = rdma_mock_entry(LIBRARY, name));
    if (entry)
        *result = entry(a, b, c, d, e, f, g, h, i);
    pthread_setcancelstate(cancel_state, NULL);
    return entry;
}

/* A signal always interrupts poll, but the real library's read only if its handler asks for that. */
static inline bool some_handler_interrupts(void)
{
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        if (number == SIGSEGV || number == SIGBUS || sigaction(number, NULL, &action))
            continue;
        bool handled = action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
        if (handled && !(action.sa_flags & SA_RESTART))
            return true;
    }
    return false;
}

/* Programs end their event threads by cancelling or interrupting them, so the waiting is here. */
static inline bool await_event(int fd)
{
    struct pollfd entry = {.fd = fd, .events = POLLIN};
    int flags = fcntl(fd, F_GETFL);
    while (flags >= 0 && !(flags & O_NONBLOCK) && poll(&entry, 1, -1) < 0)
        if (errno != EINTR || some_handler_interrupts())
            return false;
    return true;
}

#define FORWARDS(symbol, name, failure, ready)                                                  \
    long symbol(WORDS)                                                                          \
    {                                                                                           \
        long result;                                                                            \
        if ((ready) && forward(&caches[__COUNTER__], name, &result, a, b, c, d, e, f, g, h, i)) \
            return result;                                                                      \
        return failure;                                                                         \
    }

#define FUNCTION(symbol, name, failure) FORWARDS(symbol, name, failure, true)
#define WAITS(symbol, name) FORWARDS(symbol, name, -1, await_event(rdma_mock_descriptor(name, a)))
#define IGNORED(symbol) void symbol(void) {}
#define DATA(symbol) bool symbol;
