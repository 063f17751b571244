"use strict";(self.rspackChunkcudadoc=self.rspackChunkcudadoc||[]).push([[1],{20(e,t,n){var r=n(21),o=n.n(r),a=n(22),i=(n.n(a))()(o());i.push([e.id,`/* The two marks differ in pattern as well as in colour. */
.cm-editor .cm-line.cudadoc-line-fails {
  background: rgb(229 57 53 / 16%);
  box-shadow: inset 3px 0 0 rgb(229 57 53);
}

.cm-editor .cm-line.cudadoc-line-origin {
  background:
    repeating-linear-gradient(rgb(232 160 20) 0 3px, transparent 3px 5px) left / 3px 100% no-repeat,
    rgb(232 160 20 / 16%);
}

/* Without this extension a location leads nowhere, so only here does it look like a link. */
.jp-Notebook .cudadoc-location {
  color: var(--jp-content-link-color);
  cursor: pointer;
  opacity: 1 !important;
  text-decoration: underline;
  text-underline-offset: 2px;
}

/* The controls die with their kernel. The report above them stays, and needs no "model not found" beneath it. */
.jp-OutputArea-child:has(.cudadoc-controls.jupyter-widgets-disconnected) {
  display: none;
}

.jp-OutputArea-child:has(.cudadoc-report) + .jp-OutputArea-child > .jupyter-widgets:not(:has(*)) {
  display: none;
}

.cudadoc-status-item {
  background: none;
  border: none;
  color: var(--jp-ui-font-color1);
  cursor: pointer;
  font: var(--jp-ui-font-size1) var(--jp-ui-font-family);
  padding: 0 6px;
  white-space: nowrap;
}

.cudadoc-status-item[data-status='lost'] {
  background: rgb(198 40 40);
  color: white;
  font-weight: bold;
}

.cudadoc-output {
  white-space: pre-wrap;
}
`,""]),n.d(t,{},{A:i})},22(e){e.exports=function(e){var t=[];return t.toString=function(){return this.map(function(t){var n="",r=void 0!==t[5];return t[4]&&(n+="@supports (".concat(t[4],") {")),t[2]&&(n+="@media ".concat(t[2]," {")),r&&(n+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),n+=e(t),r&&(n+="}"),t[2]&&(n+="}"),t[4]&&(n+="}"),n}).join("")},t.i=function(e,n,r,o,a){"string"==typeof e&&(e=[[null,e,void 0]]);var i={};if(r)for(var c=0;c<this.length;c++){var s=this[c][0];null!=s&&(i[s]=!0)}for(var u=0;u<e.length;u++){var d=[].concat(e[u]);r&&i[d[0]]||(void 0!==a&&(void 0===d[5]||(d[1]="@layer".concat(d[5].length>0?" ".concat(d[5]):""," {").concat(d[1],"}")),d[5]=a),n&&(d[2]&&(d[1]="@media ".concat(d[2]," {").concat(d[1],"}")),d[2]=n),o&&(d[4]?(d[1]="@supports (".concat(d[4],") {").concat(d[1],"}"),d[4]=o):d[4]="".concat(o)),t.push(d))}},t}},21(e){e.exports=function(e){return e[1]}},13(e,t,n){n.r(t);var r=n(14),o=n.n(r),a=n(15),i=n.n(a),c=n(16),s=n.n(c),u=n(17),d=n.n(u),p=n(18),l=n.n(p),f=n(19),h=n.n(f),v=n(20),m={};m.styleTagTransform=h(),m.setAttributes=d(),m.insert=s().bind(null,"head"),m.domAPI=i(),m.insertStyleElement=l(),o()(v.A,m);let y=v.A&&v.A.locals?v.A.locals:void 0;n.d(t,{},{default:y})},14(e){var t=[];function n(e){for(var n=-1,r=0;r<t.length;r++)if(t[r].identifier===e){n=r;break}return n}function r(e,r){for(var o={},a=[],i=0;i<e.length;i++){var c=e[i],s=r.base?c[0]+r.base:c[0],u=o[s]||0,d="".concat(s," ").concat(u);o[s]=u+1;var p=n(d),l={css:c[1],media:c[2],sourceMap:c[3],supports:c[4],layer:c[5]};if(-1!==p)t[p].references++,t[p].updater(l);else{var f=function(e,t){var n=t.domAPI(t);return n.update(e),function(t){t?(t.css!==e.css||t.media!==e.media||t.sourceMap!==e.sourceMap||t.supports!==e.supports||t.layer!==e.layer)&&n.update(e=t):n.remove()}}(l,r);r.byIndex=i,t.splice(i,0,{identifier:d,updater:f,references:1})}a.push(d)}return a}e.exports=function(e,o){var a=r(e=e||[],o=o||{});return function(e){e=e||[];for(var i=0;i<a.length;i++){var c=n(a[i]);t[c].references--}for(var s=r(e,o),u=0;u<a.length;u++){var d=n(a[u]);0===t[d].references&&(t[d].updater(),t.splice(d,1))}a=s}}},16(e){var t={};e.exports=function(e,n){var r=function(e){if(void 0===t[e]){var n=document.querySelector(e);if(window.HTMLIFrameElement&&n instanceof window.HTMLIFrameElement)try{n=n.contentDocument.head}catch(e){n=null}t[e]=n}return t[e]}(e);if(!r)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");r.appendChild(n)}},18(e){e.exports=function(e){var t=document.createElement("style");return e.setAttributes(t,e.attributes),e.insert(t,e.options),t}},17(e,t,n){e.exports=function(e){var t=n.nc;t&&e.setAttribute("nonce",t)}},15(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=e.insertStyleElement(e);return{update:function(n){var r,o,a;r="",n.supports&&(r+="@supports (".concat(n.supports,") {")),n.media&&(r+="@media ".concat(n.media," {")),(o=void 0!==n.layer)&&(r+="@layer".concat(n.layer.length>0?" ".concat(n.layer):""," {")),r+=n.css,o&&(r+="}"),n.media&&(r+="}"),n.supports&&(r+="}"),(a=n.sourceMap)&&"u">typeof btoa&&(r+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),e.styleTagTransform(r,t,e.options)},remove:function(){var e;null===(e=t).parentNode||e.parentNode.removeChild(e)}}}},19(e){e.exports=function(e,t){if(t.styleSheet)t.styleSheet.cssText=e;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(e))}}}}]);