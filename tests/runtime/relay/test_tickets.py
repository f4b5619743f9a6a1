import numpy as np

from aitune_triton.runtime.relay.tickets import TicketReturn, Tickets


def issued(tickets, count, now=0):
    return [tickets.issue({"rows": np.zeros((2, 1))}, now) for _ in range(count)]


def test_a_ticket_that_comes_back_also_covers_the_lost_ones_before_it():
    tickets, others = Tickets(), Tickets()
    _, second, _ = issued(tickets, 3)
    issued(others, 3)
    TicketReturn().send_back(second)
    assert (tickets.collect(1), len(tickets), others.collect(0.1)) == (2, 1, 0)


def test_tickets_expire_if_none_comes_back_but_later_where_the_graphs_are_slow():
    tickets = Tickets()
    TicketReturn().send_back(*issued(tickets, 1))
    assert tickets.collect(4) == 1
    issued(tickets, 2, now=10)
    assert [tickets.collect(now) for now in (17, 19)] == [0, 2]


def test_where_all_tickets_are_lost_one_more_request_soon_gets_through():
    tickets = Tickets()
    issued(tickets, 16, now=10)
    assert [tickets.collect(now) for now in (10.4, 10.6, 10.7)] == [0, 1, 0]
    TicketReturn().send_back(*issued(tickets, 1, now=10.7))
    assert (tickets.collect(10.8), len(tickets)) == (16, 0)
