from emitters.indexing.sizes import doublings, power_above, power_below

POWERS = [2**bit for bit in range(8)]


def test_powers_of_two_against_a_search():
    for number in range(100):
        assert power_above(number) == min(power for power in POWERS if power >= number)
        assert power_below(number) == max(power for power in POWERS if power <= max(1, number))
        for first in (1, 2, 3, 16):
            assert doublings(first, number) == [first * power for power in POWERS if first * power < number]
