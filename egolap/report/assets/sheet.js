const enlarged = document.getElementById("enlarged");
enlarged.onclick = () => enlarged.close();
for (const picture of document.querySelectorAll(".picture")) {
  picture.onclick = () => {
    enlarged.replaceChildren(...picture.cloneNode(true).children);
    enlarged.showModal();
  };
}
