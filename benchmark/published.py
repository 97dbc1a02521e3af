"""The benchmarks' tasks and the scores that the two papers print. Nothing here was measured by this project.

[FNC] Yang et al., Full Network Capacity Framework for Sample-Efficient Deep Reinforcement Learning.
[DER] van Hasselt, Hessel and Aslanides, When to use parametric models in reinforcement learning?
"""

# SimPLe and DER (there called Rainbow) are from Table 1 of [DER], the later columns from Table 1 of [FNC].
# Both papers print the same human and random scores.
_ATARI_COLUMNS = ("Human", "Random", "SimPLe", "DER", "DrQ(eps)", "SPR", "SR-SPR", "BBF", "FNC")
_ATARI_ROWS = {
    "alien": (7127.7, 227.8, 405.2, 739.9, 865.2, 841.9, 1107.8, 1121.7, 1250.3),
    "amidar": (1719.5, 5.8, 88.0, 188.6, 137.8, 179.7, 203.4, 236.6, 173.7),
    "assault": (742.0, 222.4, 369.3, 431.2, 579.6, 565.6, 1088.9, 2004.5, 2521.4),
    "asterix": (8503.3, 210.0, 1089.5, 470.8, 763.6, 962.5, 903.1, 3169.8, 4410.7),
    "bank_heist": (753.1, 14.2, 8.2, 51.0, 232.9, 345.4, 531.7, 768.8, 781.3),
    "battle_zone": (37187.5, 2360.0, 5184.4, 10124.6, 10165.3, 14834.1, 17671.0, 23681.4, 23338.0),
    "boxing": (12.1, 0.1, 9.1, 0.2, 9.0, 35.7, 45.8, 77.4, 79.8),
    "breakout": (30.5, 1.7, 12.7, 1.9, 19.8, 19.6, 25.5, 331.1, 374.2),
    "chopper_command": (7387.8, 811.0, 1246.9, 861.8, 844.6, 946.3, 2362.1, 4251.6, 2802.2),
    "crazy_climber": (35829.4, 10780.5, 39827.8, 16185.3, 21539.0, 36700.5, 45544.1, 60864.5, 63323.2),
    "demon_attack": (1971.0, 152.1, 169.5, 508.0, 1321.5, 517.6, 2814.4, 18298.4, 20798.0),
    "freeway": (29.6, 0.0, 20.3, 27.9, 20.3, 19.3, 25.4, 23.1, 27.1),
    "frostbite": (4334.7, 65.2, 254.7, 866.8, 1014.2, 1170.7, 2584.8, 2023.1, 1377.4),
    "gopher": (2412.5, 257.6, 771.0, 349.5, 621.6, 660.6, 712.4, 1209.4, 1629.7),
    "hero": (30826.4, 1027.0, 1295.1, 6857.0, 4167.9, 5858.6, 8524.0, 5741.8, 5604.6),
    "jamesbond": (302.8, 29.0, 125.3, 301.6, 349.1, 366.5, 389.1, 1124.6, 1058.7),
    "kangaroo": (3035.0, 52.0, 323.1, 779.3, 1088.4, 3617.4, 3631.7, 5032.1, 8202.0),
    "krull": (2665.5, 1598.0, 4539.9, 2851.5, 4402.1, 3681.6, 5911.8, 8069.8, 8075.1),
    "kung_fu_master": (22736.3, 258.5, 17257.2, 14346.1, 11467.4, 14783.2, 18649.4, 16616.9, 21508.6),
    "ms_pacman": (6951.6, 307.3, 762.8, 1204.1, 1218.1, 1318.4, 1574.1, 2217.8, 1994.9),
    "pong": (14.6, -20.7, 5.2, -19.3, -9.1, -5.4, 2.9, 13.7, 10.2),
    "private_eye": (69571.3, 24.9, 58.3, 97.8, 3.5, 86.0, 97.9, 39.1, 54.0),
    "qbert": (13455.0, 163.9, 559.8, 1152.9, 1810.7, 866.3, 4044.1, 3245.3, 2897.7),
    "road_runner": (7845.0, 11.5, 5169.4, 9600.0, 11211.4, 12213.1, 13463.4, 26419.0, 30723.0),
    "seaquest": (42054.7, 68.4, 370.9, 354.1, 352.3, 558.1, 819.0, 988.6, 835.6),
    "up_n_down": (11693.2, 533.4, 2152.6, 2877.4, 4324.5, 10859.2, 112450.3, 15122.7, 17093.7),
}

# Table 2 of [FNC]. The baselines had 100,000 simulator frames; FNC's "100K" may be frames or agent steps.
_DMC_COLUMNS = ("Dreamer", "CURL", "DrQ", "PlayVirtual", "FNC")
_DMC_ROWS = {
    "ball_in_cup-catch": (246, 769, 913, 926, 962),
    "cartpole-swingup": (326, 582, 759, 816, 850),
    "cheetah-run": (235, 299, 344, 474, 475),
    "finger-spin": (341, 767, 901, 915, 799),
    "reacher-easy": (314, 538, 601, 785, 936),
    "walker-walk": (277, 403, 612, 460, 767),
}

ATARI_GAMES = tuple(_ATARI_ROWS)
DMC_TASKS = tuple(_DMC_ROWS)

# SCORES[suite][column][task] is a mean raw score.
SCORES: dict[str, dict[str, dict[str, float]]] = {
    "atari": {name: {game: row[i] for game, row in _ATARI_ROWS.items()} for i, name in enumerate(_ATARI_COLUMNS)},
    "dmc": {name: {task: row[i] for task, row in _DMC_ROWS.items()} for i, name in enumerate(_DMC_COLUMNS)},
}

# AGGREGATES[suite][column][metric] as printed in Tables 1 and 2 of [FNC]; on Atari, 1.0 is human.
AGGREGATES = {
    "atari": {
        "DrQ(eps)": {"iqm": 0.280, "median": 0.313, "mean": 0.465, "optimality_gap": 0.631},
        "SPR": {"iqm": 0.337, "median": 0.396, "mean": 0.616, "optimality_gap": 0.577},
        "SR-SPR": {"iqm": 0.631, "median": 0.685, "mean": 1.272, "optimality_gap": 0.433},
        "BBF": {"iqm": 0.940, "median": 0.755, "mean": 2.175, "optimality_gap": 0.377},
        "FNC": {"iqm": 1.073, "median": 0.894, "mean": 2.401, "optimality_gap": 0.367},
    },
    "dmc": {
        "Dreamer": {"median": 295.5, "mean": 289.8},
        "CURL": {"median": 560.0, "mean": 559.7},
        "DrQ": {"median": 685.5, "mean": 688.3},
        "PlayVirtual": {"median": 800.5, "mean": 729.3},
        "FNC": {"median": 824.5, "mean": 798.2},
    },
}
