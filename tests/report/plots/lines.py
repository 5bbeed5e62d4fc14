def find_line(axes, label):
    (line,) = (line for line in axes.lines if line.get_label() == label)
    return line
