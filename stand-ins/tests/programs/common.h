/* Shared by the test programs, which use only the interfaces of the man pages. */

#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #condition, errno);     \
            exit(2);                                                                      \
        }                                                                                 \
    } while (0)

static inline struct ibv_context *open_device(int index)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    CHECK(list);
    struct ibv_context *context = ibv_open_device(list[index]);
    CHECK(context);
    ibv_free_device_list(list);
    return context;
}
