"""Makes a box, runs a script in it, and reads what the script wrote."""

from hopd.client import Hopd

with Hopd() as hopd, hopd.boxes.create(size="small", delete_after=600) as box:
    box.files.write("job/squares.py", "print(*(n * n for n in range(1, 6)), file=open('squares.txt', 'w'))")
    result = box.exec("python3 squares.py", cwd="job", timeout=60)
    print("exit code:", result.exit_code)
    print("squares:", box.files.read("job/squares.txt").decode(), end="")
