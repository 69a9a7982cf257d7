/* Prints what the functions that need no device give, to compare with the real libraries. */

#include "common.h"

int main(void)
{
    /* Later releases name more values, and the real library has no text for node type 0. */
    for (int value = -1; value < 25; value++) {
        int mbps = ibv_rate_to_mbps(value), mult = ibv_rate_to_mult(value);
        printf("%d %d %d %d\n", mbps, mult, mbps_to_ibv_rate(mbps), mult_to_ibv_rate(mult));
        printf("%s; %s; ", ibv_wc_status_str(value), ibv_port_state_str(value));
        printf("%s; ", ibv_node_type_str(value ? value : -1));
        printf("%s; %s\n", ibv_event_type_str(value < 20 ? value : 99), rdma_event_str(value < 16 ? value : 99));
    }
}
