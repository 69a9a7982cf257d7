/* Connects to a child that then makes no calls, works on its memory through the extended
 * interfaces, and ends as the first argument says: with a bad key, or by killing the child.
 * A second argument forbids both processes to use process_vm_readv and process_vm_writev. */

#include "common.h"
#include <arpa/inet.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { SIZE = 1 << 20 };
static _Alignas(8) unsigned char memory[2 * SIZE];

struct target { uint64_t address; uint32_t key; };

static struct rdma_event_channel *channel;
static struct ibv_cq_ex *cq;
static struct ibv_qp_ex *qp;
static struct ibv_mr *mr;

static void forbid_direct_copies(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, rules}));
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type type, struct target *target)
{
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == type);
    struct rdma_cm_id *id = event->id;
    if (target)
        memcpy(target, event->param.conn.private_data, sizeof *target);
    CHECK(!rdma_ack_cm_event(event));
    return id;
}

static struct rdma_cm_id *new_id(void)
{
    struct rdma_cm_id *id;
    uint8_t timeout = 12;
    CHECK((channel = rdma_create_event_channel()) && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    return id;
}

static void create_queues(struct rdma_cm_id *id, size_t registered)
{
    struct ibv_cq_init_attr_ex entries = {.cqe = 8, .wc_flags = IBV_WC_EX_WITH_QP_NUM};
    CHECK((cq = ibv_create_cq_ex(id->verbs, &entries)));
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = ibv_cq_ex_to_cq(cq), .qp_type = IBV_QPT_RC,
        .cap = {4, 4, 1, 1, 0}, .sq_sig_all = 1, .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE |
                          IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    };
    CHECK(!rdma_create_qp_ex(id, &attr) && (qp = ibv_qp_to_qp_ex(id->qp)));
    int remote = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    CHECK((mr = ibv_reg_mr(id->pd, memory, registered, IBV_ACCESS_LOCAL_WRITE | remote)));
}

static void serve(struct sockaddr *address, int ready)
{
    struct rdma_cm_id *id = new_id();
    CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    CHECK(!rdma_bind_addr(id, address) && !rdma_listen(id, 1) && write(ready, "", 1) == 1);
    create_queues(id = expect(RDMA_CM_EVENT_CONNECT_REQUEST, NULL), SIZE);
    struct ibv_sge room = {(uintptr_t)memory, 8, mr->lkey};
    struct ibv_recv_wr *bad;
    CHECK(!ibv_post_recv(id->qp, &(struct ibv_recv_wr){.sg_list = &room, .num_sge = 1}, &bad));
    struct target target = {(uintptr_t)memory, mr->rkey};
    CHECK(!rdma_accept(id, &(struct rdma_conn_param){&target, sizeof target, 1, 1, .rnr_retry_count = 7}));
    for (;;)
        pause();
}

/* Gives the request that has been started its memory, posts it and waits for it. */
static enum ibv_wc_status finish(unsigned char *start, uint32_t length)
{
    int polled;
    ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)start, length);
    CHECK(!ibv_wr_complete(qp));
    while ((polled = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0})) == ENOENT)
        sched_yield();
    CHECK(!polled && cq->wr_id == qp->wr_id && ibv_wc_read_qp_num(cq) == qp->qp_base.qp_num);
    enum ibv_wc_status status = cq->status;
    CHECK(ibv_next_poll(cq) == ENOENT);
    ibv_end_poll(cq);
    return status;
}

static struct ibv_qp_ex *start(void)
{
    ibv_wr_start(qp);
    qp->wr_id++;
    qp->wr_flags = 0;
    return qp;
}

int main(int count, char **arguments)
{
    struct sockaddr_in address = {AF_INET, htons(7471), {inet_addr("127.0.0.2")}, {0}};
    int ready[2];
    CHECK(count >= 2 && !pipe(ready));
    if (count > 2)
        forbid_direct_copies();
    pid_t child = fork();
    if (!child)
        serve((struct sockaddr *)&address, ready[1]);
    CHECK(!close(ready[1]) && read(ready[0], memory, 1) == 1);

    struct target target;
    struct rdma_cm_id *id = new_id();
    CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000));
    expect(RDMA_CM_EVENT_ADDR_RESOLVED, NULL);
    CHECK(!strcmp(ibv_get_device_name(id->verbs->device), "mock1") && !rdma_resolve_route(id, 1000));
    create_queues(expect(RDMA_CM_EVENT_ROUTE_RESOLVED, NULL), sizeof memory);
    CHECK(!rdma_connect(id, &(struct rdma_conn_param){NULL, 0, 1, 1, .retry_count = 6}));
    expect(RDMA_CM_EVENT_ESTABLISHED, &target);

    uint64_t *first = (uint64_t *)memory, *copy = (uint64_t *)(memory + SIZE);
    for (size_t at = 0; at < SIZE; at++)
        memory[at] = at % 251;
    ibv_wr_rdma_write(start(), target.key, target.address);
    CHECK(finish(memory, SIZE) == IBV_WC_SUCCESS);
    *first = 40;
    ibv_wr_send(start());
    CHECK(finish(memory, 8) == IBV_WC_SUCCESS);
    ibv_wr_atomic_fetch_add(start(), target.key, target.address, 2);
    CHECK(finish(memory + SIZE, 8) == IBV_WC_SUCCESS && *copy == 40);
    *first = 42;
    ibv_wr_rdma_read(start(), target.key, target.address);
    CHECK(finish(memory + SIZE, SIZE) == IBV_WC_SUCCESS && !memcmp(first, copy, SIZE));

    if (!strcmp(arguments[1], "overreach")) {
        ibv_wr_rdma_read(start(), target.key, target.address + SIZE - 4);
        CHECK(finish(memory, 8) == IBV_WC_REM_ACCESS_ERR);
    }
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    expect(RDMA_CM_EVENT_DISCONNECTED, NULL);
    if (!strcmp(arguments[1], "kill")) {
        ibv_wr_rdma_write(start(), target.key, target.address);
        CHECK(finish(memory, 8) == IBV_WC_RETRY_EXC_ERR);
    }
    rdma_destroy_qp(id);
    CHECK(!ibv_dereg_mr(mr) && !ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) && !rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);
    puts("done");
}
