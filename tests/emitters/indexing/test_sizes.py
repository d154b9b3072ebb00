from emitters.indexing.sizes import ceil_power_of_two, doublings, floor_power_of_two

POWERS = [2**bit for bit in range(8)]


def test_the_helpers_on_powers_of_two_agree_with_a_search():
    for number in range(100):
        assert ceil_power_of_two(number) == min(power for power in POWERS if power >= number)
        assert floor_power_of_two(number) == max(power for power in POWERS if power <= max(1, number))
        for first in (1, 2, 3, 16):
            assert doublings(first, number) == [first * power for power in POWERS if first * power < number]
