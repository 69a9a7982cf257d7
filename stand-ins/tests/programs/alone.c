/* Scenarios for one process, chosen by the first argument. */

#include "common.h"
#include <pthread.h>
#include <rdma/rsocket.h>
#include <sys/time.h>

static void unsupported(void)
{
    for (int repeat = 0; repeat < 2; repeat++)
        CHECK(rsocket(AF_INET, SOCK_STREAM, 0) == -1 && errno == EOPNOTSUPP);
    CHECK(!ibv_import_device(0) && errno == EOPNOTSUPP);
}

static void two_domains(void)
{
    struct ibv_context *context = open_device(0);
    for (int call = 1; call <= 2; call++) {
        struct ibv_pd *pd = ibv_alloc_pd(context);
        printf("call %d: %s\n", call, pd ? "ok" : strerror(errno));
        CHECK(!pd || !ibv_dealloc_pd(pd));
    }
    CHECK(!ibv_close_device(context));
}

static void misuse(void)
{
    struct ibv_context *context = open_device(0);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd && !ibv_dealloc_pd(pd));
    ibv_dealloc_pd(pd);
    CHECK(!ibv_close_device(context));
}

static void *await_connection_event(void *channel)
{
    struct rdma_cm_event *event;
    rdma_get_cm_event(channel, &event);
    return NULL;
}

static void *await_completion_event(void *channel)
{
    struct ibv_cq *cq;
    void *context;
    ibv_get_cq_event(channel, &cq, &context);
    return NULL;
}

static void *await_asynchronous_event(void *context)
{
    struct ibv_async_event event;
    ibv_get_async_event(context, &event);
    return NULL;
}

static void cancel(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    void *result;
    CHECK(argument && !pthread_create(&thread, NULL, body, argument));
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

static void ignore(int signal) { (void)signal; }

static void stop_waiting(void)
{
    struct ibv_context *context = open_device(0);
    struct ibv_comp_channel *completions = ibv_create_comp_channel(context);
    struct rdma_event_channel *connections = rdma_create_event_channel();
    cancel(await_completion_event, completions);
    cancel(await_connection_event, connections);
    cancel(await_asynchronous_event, context);

    struct rdma_cm_event *event;
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
    CHECK(rdma_get_cm_event(connections, &event) == -1 && errno == EINTR);
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));

    rdma_destroy_event_channel(connections);
    CHECK(!ibv_destroy_comp_channel(completions) && !ibv_close_device(context));
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    if (!strcmp(arguments[1], "unsupported")) unsupported();
    else if (!strcmp(arguments[1], "two-domains")) two_domains();
    else if (!strcmp(arguments[1], "misuse")) misuse();
    else if (!strcmp(arguments[1], "leak")) CHECK(ibv_alloc_pd(open_device(0)));
    else if (!strcmp(arguments[1], "stop-waiting")) stop_waiting();
    else CHECK(!"a known scenario");
    puts("done");
}
