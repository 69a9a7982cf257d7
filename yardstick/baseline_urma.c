/* The yardstick's loop in plain C, for the null liburma only, which needs no real set-up.
 * Usage: baseline_urma MESSAGES (a multiple of 16). Link it with null_urma.c built as liburma.so.0. */
#include <stdlib.h>

#include "null_urma.h"

enum { DEPTH = 16, SIZE = 64 };

void *urma_create_jfc(void), *urma_register_seg(void), *urma_import_jetty(void);

int main(int argc, char **argv)
{
	static char memory[2 * DEPTH * SIZE];
	long messages = atol(argv[1]), received = 0;
	void *jfc = urma_create_jfc(), *segment = urma_register_seg(), *itself = urma_import_jetty();
	struct jetty *jetty = urma_create_jetty(NULL, NULL);

	for (long sent = 0; sent < messages; sent += DEPTH) {
		for (int i = 0; i < DEPTH; i++) {
			struct sge into = {(uintptr_t)memory + 2 * i * SIZE, SIZE, segment};
			struct recv_wr recv = {.id = 2 * i, .src = {&into, 1}}, *bad_recv;
			if (urma_post_jetty_recv_wr(jetty, &recv, &bad_recv))
				return 1;
			struct sge from = {into.addr + SIZE, SIZE, segment};
			struct send_wr send = {.id = 2 * i + 1, .src = {&from, 1}, .target = itself,
					       .opcode = OPC_SEND, .flag = SIGNALLED}, *bad_send;
			if (urma_post_jetty_send_wr(jetty, &send, &bad_send))
				return 1;
		}
		for (int left = 2 * DEPTH; left;) {
			struct cr cr[2 * DEPTH];
			int n = urma_poll_jfc(jfc, 2 * DEPTH, cr);
			if (n < 0)
				return 1;
			for (int i = 0; i < n; i++) {
				if (cr[i].status)
					return 1;
				if (cr[i].flag & RECEIVE)
					received += cr[i].len;
			}
			left -= n;
		}
	}
	return received != messages * SIZE;
}
